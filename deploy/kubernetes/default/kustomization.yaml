# The DaemonSet, which also makes Braid the libnccl-net.so of its nodes if no other plugin is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset
patches:
  - target: {kind: DaemonSet, name: braid-installer}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --default}
      - {op: add, path: /spec/template/spec/containers/0/readinessProbe/exec/command/-, value: --default}

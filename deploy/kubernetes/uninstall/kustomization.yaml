# The DaemonSet in reverse: its pods are ready once Braid's files are gone. Delete it then.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset
patches:
  - target: {kind: DaemonSet, name: braid-installer}
    patch: |-
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: uninstall}
      - {op: replace, path: /spec/template/spec/containers/0/readinessProbe/exec/command/1, value: uninstall}

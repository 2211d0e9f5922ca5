# The DaemonSet, which also takes Braid's start-up taint off each node once Braid is installed there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset
  - account.yaml
  - policy.yaml
patches:
  - target: {kind: DaemonSet, name: braid-installer}
    patch: |-
      - {op: add, path: /spec/template/spec/serviceAccountName, value: braid-installer}
      - {op: replace, path: /spec/template/spec/automountServiceAccountToken, value: true}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --untaint=$(NODE_NAME)}
      - op: add
        path: /spec/template/spec/containers/0/env
        value: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]

# Serves the counters of each node's jobs. With the Prometheus operator, apply podmonitor.yaml too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
  - network-policy.yaml
  - records.yaml

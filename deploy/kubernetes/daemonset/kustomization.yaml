# Installs Braid on GKE's GPU nodes that are labelled nccl-net-braid=enabled.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml

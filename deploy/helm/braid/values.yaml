image:
  # Where you pushed the image that the repository's Dockerfile builds.
  repository: ""
  # The chart's own version, if empty.
  tag: ""
imagePullSecrets: []

# The release that jobs get unless they pin one. It must be on the node. The image's, if empty.
use: ""
# Make Braid the libnccl-net.so of each node, unless another plugin is.
default: false
# Take Braid's start-up taint off each node once Braid is installed there.
removeTaint: false
# Remove every release from the nodes. Uninstall the chart once its pods are ready.
uninstall: false

# GKE mounts this folder at /usr/local/nvidia in every container that asks for a GPU.
hostPath: /home/kubernetes/bin/nvidia
nodeSelector:
  nccl-net-braid: enabled
# GKE admits this class only in kube-system.
priorityClassName: system-node-critical

exporter:
  enabled: false
  # Any image with glibc.
  image: debian:12-slim
  # These two need the Prometheus operator. `labels` are those by which it selects them.
  podMonitor: false
  rules: false
  labels: {}
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false

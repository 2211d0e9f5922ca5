image:
  # Where you pushed the image that the repository's Dockerfile builds.
  repository: ""
  # The chart's own version, if empty.
  tag: ""
  # Such as sha256:0123... It decides which image runs, so change it with the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Jobs pin a release, so a node that joins later needs more than the newest. `helm upgrade` keeps this
# many of the images that it replaces. Two let a long job outlast two upgrades.
previousReleases: 2
# Further releases for every node: tags in image.repository, or whole image names. `helm template`, and so
# Argo CD, cannot see what an upgrade replaces, and needs those releases named here.
extraReleases: []

# Make Braid the libnccl-net.so of each node, unless another plugin is.
default: false
# Take Braid's start-up taint off each node once Braid is installed there.
removeTaint: false
# Remove every release from the nodes. Uninstall the chart once its pods are ready.
uninstall: false

# GKE mounts this folder at /usr/local/nvidia in every container that asks for a GPU.
hostPath: /home/kubernetes/bin/nvidia
# GKE admits this class only in kube-system.
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {cpu: 200m, memory: 128Mi}

# These apply to the exporter too.
nodeSelector:
  nccl-net-braid: enabled
tolerations:
  - operator: Exists
affinity: {}
podLabels: {}
podAnnotations: {}
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    # Replacing these pods disturbs no job, so large pools need not go one node at a time.
    maxUnavailable: 25%

exporter:
  enabled: false
  port: 9477
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  # The exporter reads the records that jobs keep in this folder of each node.
  records:
    hostPath: /var/lib/braid/records
    # Each of these namespaces gets the claim `braid-records`, by which its jobs mount the folder.
    namespaces: [default]
    # A week lets someone look at a job that died before a weekend or a holiday.
    maxAge: 7d
  networkPolicy:
    enabled: true
    # Who may reach the port, besides the other exporters.
    from:
      - namespaceSelector:
          matchExpressions:
            - {key: kubernetes.io/metadata.name, operator: In, values: [gmp-system, monitoring]}
  # These two need the Prometheus operator. `labels` are those by which it selects them.
  podMonitor: false
  rules: false
  labels: {}
  # These two need GKE's Managed Prometheus.
  clusterPodMonitoring: false
  clusterRules: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false

apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: braid-exporter
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-exporter
  podMetricsEndpoints:
    - port: metrics
      # The label `pod` names the job's pod, and not the exporter's.
      honorLabels: true

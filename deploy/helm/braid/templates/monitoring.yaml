{{- range list "podMonitor" "rules" "clusterPodMonitoring" "clusterRules" }}
{{- if and (get $.Values.exporter .) (not $.Values.exporter.enabled) }}
{{- fail (printf "exporter.%s has nothing to watch without exporter.enabled=true" .) }}
{{- end }}
{{- end }}
{{- if .Values.exporter.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: braid-exporter
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.exporter.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-exporter
  podMetricsEndpoints:
    - port: metrics
      # The label `pod` names the job's pod, and not the exporter's.
      honorLabels: true
{{- end }}
{{- if .Values.exporter.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: braid
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.exporter.labels }}
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.exporter.clusterPodMonitoring }}
---
apiVersion: monitoring.googleapis.com/v1
kind: ClusterPodMonitoring
metadata:
  name: braid-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-exporter
  endpoints:
    - {port: metrics, interval: 30s}
  targetLabels:
    # By default the exporter's own `pod` would displace the job's.
    metadata: [namespace]
{{- end }}
{{- if .Values.exporter.clusterRules }}
---
apiVersion: monitoring.googleapis.com/v1
kind: ClusterRules
metadata:
  name: braid
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.exporter.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: braid-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    grafana_dashboard: "1"
data:
  braid.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}

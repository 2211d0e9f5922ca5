{{- if and .Values.exporter.enabled .Values.exporter.networkPolicy.enabled }}
{{- $exporters := dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "braid-exporter")) }}
# Exporters reach each other, so that `braid top` can run in one of them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: braid-exporter
  namespace: {{ .Release.Namespace }}
spec:
  podSelector: {{ toJson $exporters.podSelector }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ prepend (.Values.exporter.networkPolicy.from | default list) $exporters | toJson }}
      ports: [{port: {{ .Values.exporter.port }}}]
  egress:
    - to: [{{ toJson $exporters }}]
      ports: [{port: {{ .Values.exporter.port }}}]
{{- end }}

{{- /* A DaemonSet down to its pod's placement. Takes the chart's context and the name. */ -}}
{{- define "braid.daemonSet" -}}
{{- $values := (first .).Values }}
{{- $labels := dict "app.kubernetes.io/name" (last .) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ last . }}
  namespace: {{ (first .).Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  updateStrategy: {{ eq $values.updateStrategy.type "OnDelete" | ternary (dict "type" "OnDelete") $values.updateStrategy | toJson }}
  template:
    metadata:
      labels: {{ merge dict $labels $values.podLabels | toJson }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
      {{- with get $values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}

{{- /* Takes the user, and then the capabilities to keep. */ -}}
{{- define "braid.securityContext" -}}
runAsUser: {{ first . }}
runAsGroup: {{ first . }}
{{- if first . }}
runAsNonRoot: true
{{- end }}
privileged: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  {{- with rest . }}
  add: {{ toJson . }}
  {{- end }}
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{- define "braid.image" -}}
{{ printf "%s:%v" (required "set image.repository to where you pushed Braid's image" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "braid.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations:
  - operator: Exists
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- /* Takes the capabilities to keep. */ -}}
{{- define "braid.root" -}}
runAsUser: 0
runAsGroup: 0
privileged: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  {{- with . }}
  add: {{ toJson . }}
  {{- end }}
seccompProfile:
  type: RuntimeDefault
{{- end }}

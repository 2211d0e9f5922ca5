{{- $work := list "install" "/host/nvidia" }}
{{- if .Values.default }}{{ $work = append $work "--default" }}{{ end }}
{{- with .Values.use }}{{ $work = append $work (print "--use=" .) }}{{ end }}
{{- if .Values.uninstall }}{{ $work = list "uninstall" "/host/nvidia" }}{{ end }}
{{- $args := append $work "--keep" }}
{{- if .Values.removeTaint }}{{ $args = append $args "--untaint=$(NODE_NAME)" }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  # The name is fixed, since two installers on one node would undo each other's work.
  name: braid-installer
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: braid-installer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-installer
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-installer
    spec:
      {{- include "braid.placement" . | nindent 6 }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      automountServiceAccountToken: {{ .Values.removeTaint }}
      {{- if .Values.removeTaint }}
      serviceAccountName: braid-installer
      {{- end }}
      containers:
        - name: installer
          image: {{ include "braid.image" . }}
          args: {{ toJson $args }}
          {{- if .Values.removeTaint }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- end }}
          readinessProbe:
            exec:
              command: {{ concat (list "/braid-installer") $work (list "--check") | toJson }}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {cpu: 200m, memory: 128Mi}
          securityContext:
            {{- include "braid.root" list | nindent 12 }}
          volumeMounts:
            - {name: nvidia, mountPath: /host/nvidia}
      volumes:
        - name: nvidia
          hostPath:
            path: {{ quote .Values.hostPath }}
            type: DirectoryOrCreate

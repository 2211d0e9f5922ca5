{{- if .Values.exporter.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: braid-exporter
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: braid-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-exporter
    spec:
      {{- include "braid.placement" . | nindent 6 }}
      hostPID: true
      automountServiceAccountToken: false
      initContainers:
        - name: braid
          image: {{ include "braid.image" . }}
          args: [install, /opt]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: braid, mountPath: /opt/braid}
      containers:
        - name: exporter
          image: {{ quote .Values.exporter.image }}
          command: [/opt/braid/braid, metrics, --listen, ":9477"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: 9477}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            {{- include "braid.root" (list "SYS_PTRACE" "DAC_READ_SEARCH") | nindent 12 }}
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - {name: braid, mountPath: /opt/braid, readOnly: true}
      volumes:
        - name: braid
          emptyDir: {}
{{- end }}

{{- if .Values.exporter.enabled }}
{{- $exporter := .Values.exporter }}
{{- /* Not 65534, which jobs often run as. */}}
{{- $user := 9477 }}
{{ include "braid.daemonSet" (list . "braid-exporter") }}
      automountServiceAccountToken: false
      initContainers:
        # The kubelet makes the folder for root alone.
        - name: share-records
          image: {{ include "braid.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [share-records, /records, --owner={{ $user }}]
          resources: {{ toJson $exporter.resources }}
          securityContext:
            {{- include "braid.securityContext" (list 0 "CHOWN") | nindent 12 }}
          volumeMounts:
            - {name: records, mountPath: /records}
      containers:
        - name: exporter
          image: {{ include "braid.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/braid, metrics, --dir=/records, "--prune={{ $exporter.records.maxAge }}", "--listen=:{{ $exporter.port }}"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: {{ $exporter.port }}}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources: {{ toJson $exporter.resources }}
          securityContext:
            {{- include "braid.securityContext" (list $user) | nindent 12 }}
          volumeMounts:
            - {name: records, mountPath: /records}
      volumes:
        - name: records
          hostPath:
            path: {{ quote $exporter.records.hostPath }}
            type: DirectoryOrCreate
{{- end }}

{{- $work := list "install" "/host/nvidia" }}
{{- if .Values.default }}{{ $work = append $work "--default" }}{{ end }}
{{- if .Values.uninstall }}{{ $work = list "uninstall" "/host/nvidia" }}{{ end }}
{{- $args := append $work "--keep" }}
{{- if .Values.removeTaint }}{{ $args = append $args "--untaint=$(NODE_NAME)" }}{{ end }}
{{- /* The name is fixed, since two installers on one node would undo each other's work. */}}
{{ include "braid.daemonSet" (list . "braid-installer") }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      automountServiceAccountToken: {{ .Values.removeTaint }}
      {{- if .Values.removeTaint }}
      serviceAccountName: braid-installer
      {{- end }}
      {{- with include "braid.otherReleases" . | fromJson }}
      # These finish first, so a new node has every release before it loses its taint.
      initContainers:
        {{- range $name, $image := . }}
        - name: {{ $name }}
          image: {{ quote $image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [install, /host/nvidia, --beside]
          resources: {{ toJson $.Values.resources }}
          securityContext:
            {{- include "braid.securityContext" (list 0) | nindent 12 }}
          volumeMounts:
            - {name: nvidia, mountPath: /host/nvidia}
        {{- end }}
      {{- end }}
      containers:
        - name: installer
          image: {{ include "braid.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "braid.securityContext" (list 0) | nindent 12 }}
          volumeMounts:
            - {name: nvidia, mountPath: /host/nvidia}
      volumes:
        - name: nvidia
          hostPath:
            path: {{ quote .Values.hostPath }}
            type: DirectoryOrCreate

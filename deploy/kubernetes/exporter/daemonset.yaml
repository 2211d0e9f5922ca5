apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: braid-exporter
  namespace: kube-system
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
      nodeSelector:
        nccl-net-braid: enabled
      tolerations:
        - operator: Exists
      # The counters are found among the open files of the jobs' processes.
      hostPID: true
      automountServiceAccountToken: false
      initContainers:
        - name: braid
          image: braid-installer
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
          # Any image with glibc will do.
          image: debian:12-slim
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
            runAsUser: 0
            runAsGroup: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH]
            seccompProfile:
              type: RuntimeDefault
            # The runtime's profile lets a container look only at processes of the same profile.
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - {name: braid, mountPath: /opt/braid, readOnly: true}
      volumes:
        - name: braid
          emptyDir: {}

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
      automountServiceAccountToken: false
      initContainers:
        # The kubelet makes the folder for root alone.
        - name: share-records
          image: braid-installer
          args: [share-records, /records, --owner=9477]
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
              add: [CHOWN]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: records, mountPath: /records}
      containers:
        - name: exporter
          image: braid-installer
          command: [/braid, metrics, --dir=/records, --prune=7d, "--listen=:9477"]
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
            # Not 65534, which jobs often run as.
            runAsUser: 9477
            runAsGroup: 9477
            runAsNonRoot: true
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: records, mountPath: /records}
      volumes:
        - name: records
          hostPath:
            path: /var/lib/braid/records
            type: DirectoryOrCreate

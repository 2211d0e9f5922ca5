apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: braid-installer
  # GKE admits system-node-critical pods only here.
  namespace: kube-system
  labels:
    app.kubernetes.io/name: braid-installer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-installer
  updateStrategy:
    rollingUpdate:
      # Replacing this pod disturbs no job, so large pools need not go one node at a time.
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-installer
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: cloud.google.com/gke-accelerator
                    operator: Exists
                  - key: nccl-net-braid
                    operator: In
                    values: [enabled]
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      containers:
        - name: installer
          image: braid-installer
          args: [install, /host/nvidia, --keep]
          readinessProbe:
            exec:
              command: [/braid-installer, install, /host/nvidia, --check]
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {cpu: 200m, memory: 128Mi}
          securityContext:
            # Root only because root owns the folder; it has no capability.
            runAsUser: 0
            runAsGroup: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: nvidia
              mountPath: /host/nvidia
      volumes:
        # GKE mounts this folder at /usr/local/nvidia in every container that asks for a GPU.
        - name: nvidia
          hostPath:
            path: /home/kubernetes/bin/nvidia
            type: DirectoryOrCreate

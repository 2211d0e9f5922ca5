# Measures all-reduce through Braid between two nodes. It takes no GPU, and rank 0 logs the table.
apiVersion: v1
kind: Service
metadata:
  name: braid-benchmark
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: braid-benchmark
---
apiVersion: batch/v1
kind: Job
metadata:
  name: braid-benchmark
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A rank cannot rejoin a run.
  backoffLimit: 0
  activeDeadlineSeconds: 1800
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-benchmark
    spec:
      subdomain: braid-benchmark
      restartPolicy: Never
      automountServiceAccountToken: false
      nodeSelector:
        nccl-net-braid: enabled
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: braid-benchmark
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: benchmark
          image: braid-installer
          # -T lets one pod wait for the other's node to scale up.
          command: [/braid, perf, all_reduce, -b, "8", -e, 256M, -f, "2", -T, "900"]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: braid-benchmark-0.braid-benchmark}
            - {name: MASTER_PORT, value: "29500"}
          resources:
            # No CPU limit, which would throttle the transfer that is being measured.
            requests: {cpu: "4", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]

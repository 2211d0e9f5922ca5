# Surveys a node pool, and then compares Braid, NCCL's Socket and Fast Socket on it, by all-reduce and by a
# recommender's step. Rank 0 logs the results.
apiVersion: v1
kind: Service
metadata:
  name: braid-survey
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: braid-survey
---
apiVersion: batch/v1
kind: Job
metadata:
  name: braid-survey
spec:
  completionMode: Indexed
  # The number of nodes. WORLD_SIZE below is the same.
  completions: 2
  parallelism: 2
  # A rank cannot rejoin a run.
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-survey
    spec:
      subdomain: braid-survey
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
                  app.kubernetes.io/name: braid-survey
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: braid
          image: braid-installer
          args: [install, /opt]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: braid, mountPath: /opt/braid}
      containers:
        - name: survey
          # It fetches NVIDIA's wheel, which holds NCCL's Socket. An image with PyTorch has that already.
          image: python:3.12-slim
          command:
            - bash
            - -c
            - |
              # -T lets a pod wait for the others' nodes to scale up. A suspect is no reason to stop.
              /opt/braid/braid survey -T 900
              if [[ ! -e $BRAID_LIBNCCL ]]; then
                pip install --quiet --no-cache-dir --no-deps --target /tmp/nccl nvidia-nccl-cu12==2.30.7
              fi
              plugins=(--plugin braid --plugin socket --plugin socket-4x1 --plugin socket-1x16)
              if [[ -e $FAST_SOCKET ]]; then plugins+=(--plugin "$FAST_SOCKET"); else echo "No Fast Socket on this node"; fi
              /opt/braid/braid compare -T 900 "${plugins[@]}" all_reduce -b 64K -e 256M -f 4 -n 5 -w 2 || exit
              # A recommender's step, at a scale that fits the pod's memory.
              exec /opt/braid/braid compare -T 900 "${plugins[@]}" dlrm --scale 4
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: braid-survey-0.braid-survey}
            - {name: MASTER_PORT, value: "29500"}
            - {name: BRAID_LIBNCCL, value: /tmp/nccl/nvidia/nccl/lib/libnccl.so.2}
            # Whichever plugin is the node's default.
            - {name: FAST_SOCKET, value: /usr/local/nvidia/lib64/libnccl-net.so}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
          resources:
            # No CPU limit, which would throttle the transfer that is being measured.
            requests: {cpu: "4", memory: 4Gi}
            # GKE shows the node's plugins only to a container with a GPU.
            limits: {memory: 4Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: braid, mountPath: /opt/braid, readOnly: true}
      volumes:
        - name: braid
          emptyDir: {}

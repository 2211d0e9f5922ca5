# Trains the small recommender of nccl-tests/dlrm.py over Braid, on two nodes. It needs the chart with
# exporter.enabled, and first:
#   kubectl create configmap recommender --from-file nccl-tests/dlrm.py
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: recommender
spec:
  failurePolicy:
    maxRestarts: 1
  replicatedJobs:
    - name: workers
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels: {app.kubernetes.io/name: recommender}
            spec:
              restartPolicy: Never
              nodeSelector:
                nccl-net-braid: enabled
              tolerations:
                - {key: nvidia.com/gpu, operator: Exists}
              # Two ranks on one node would not use the network.
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - topologyKey: kubernetes.io/hostname
                      labelSelector:
                        matchLabels: {app.kubernetes.io/name: recommender}
              securityContext:
                runAsNonRoot: true
                runAsUser: 65534
                seccompProfile:
                  type: RuntimeDefault
              containers:
                - name: training
                  image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
                  command:
                    # The path names a release, so all ranks get the same one during an upgrade too.
                    - /usr/local/nvidia/braid/releases/0.3.0/braid
                    - run
                    - --
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=1
                    - --node-rank=$(NODE_RANK)
                    - --master-addr=recommender-workers-0-0.recommender
                    - /model/dlrm.py
                    - --backend=nccl
                    - --steps=500
                  env:
                    - name: NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                    - {name: NCCL_BRAID_RECORD_DIR, value: /records}
                    - {name: NCCL_DEBUG, value: WARN}
                    # The model asks for repeatable results, and cuBLAS needs this to give them.
                    - {name: CUBLAS_WORKSPACE_CONFIG, value: ":4096:8"}
                  resources:
                    limits:
                      nvidia.com/gpu: 1
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop: [ALL]
                  volumeMounts:
                    - {name: model, mountPath: /model}
                    - {name: records, mountPath: /records}
              volumes:
                - name: model
                  configMap: {name: recommender}
                - name: records
                  persistentVolumeClaim: {claimName: braid-records}

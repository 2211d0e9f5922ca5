# Brings Braid into one pod, with no host path, as GKE Autopilot demands. Copy the init container, the
# volume and the `braid run --` prefix into your own workload. The image's tag pins the release.
apiVersion: v1
kind: Pod
metadata:
  name: braid-training
spec:
  restartPolicy: Never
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
    - name: training
      image: training-image
      command: [/opt/braid/braid, run, --, torchrun, train.py]
      resources:
        limits:
          nvidia.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: braid, mountPath: /opt/braid, readOnly: true}
  volumes:
    - name: braid
      emptyDir: {}

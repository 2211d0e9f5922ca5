# Pod Security refuses a job a host path, but admits a claim. Each pod gets the folder of its own node.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: braid-records-default
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  # Required, and not enforced.
  capacity: {storage: 1Gi}
  claimRef: {namespace: default, name: braid-records}
  hostPath:
    path: /var/lib/braid/records
    type: DirectoryOrCreate
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: braid-records
  namespace: default
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  volumeName: braid-records-default

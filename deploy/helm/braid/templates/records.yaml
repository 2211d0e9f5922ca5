{{- if .Values.exporter.enabled }}
{{- range .Values.exporter.records.namespaces | compact | uniq }}
---
# Pod Security refuses a job a host path, but admits a claim. Each pod gets the folder of its own node.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: braid-records-{{ . }}
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  # Required, and not enforced.
  capacity: {storage: 1Gi}
  claimRef: {namespace: {{ quote . }}, name: braid-records}
  hostPath:
    path: {{ quote $.Values.exporter.records.hostPath }}
    type: DirectoryOrCreate
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: braid-records
  namespace: {{ quote . }}
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
  volumeName: braid-records-{{ . }}
{{- end }}
{{- end }}

{{- if .Values.removeTaint }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: braid-installer
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: braid-installer
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: braid-installer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: braid-installer}
subjects:
  - kind: ServiceAccount
    name: braid-installer
    namespace: {{ .Release.Namespace }}
{{- end }}

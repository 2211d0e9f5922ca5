# Exporters reach each other, so that `braid top` can run in one of them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: braid-exporter
  namespace: kube-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: braid-exporter}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: braid-exporter}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [gmp-system, monitoring]}
      ports: [{port: 9477}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: braid-exporter}
      ports: [{port: 9477}]

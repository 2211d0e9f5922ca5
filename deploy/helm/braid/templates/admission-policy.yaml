{{- if .Values.removeTaint }}
# RBAC can only grant a patch of any field of any node. This narrows it to one taint of the pod's own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: braid-installer
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: installer
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:braid-installer'
  variables:
    - {name: spec, expression: dyn(object.spec)}
    - {name: oldSpec, expression: dyn(oldObject.spec)}
    - {name: metadata, expression: dyn(object.metadata)}
    - {name: oldMetadata, expression: dyn(oldObject.metadata)}
    - {name: taints, expression: "object.spec.?taints.orValue([])"}
    - {name: oldTaints, expression: "oldObject.spec.?taints.orValue([])"}
  validations:
    - message: Braid's installer may patch only the node that it runs on
      reason: Forbidden
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: Braid's installer may only remove its start-up taint
      reason: Forbidden
      expression: >-
        (variables.taints == variables.oldTaints || variables.taints ==
        variables.oldTaints.filter(it, it.key != 'startup-taint.cluster-autoscaler.kubernetes.io/braid'))
        && [variables.spec, variables.oldSpec].all(fields, fields.all(key,
        key == 'taints' || variables.spec[?key] == variables.oldSpec[?key]))
        && [variables.metadata, variables.oldMetadata].all(fields, fields.all(key,
        key == 'managedFields' || variables.metadata[?key] == variables.oldMetadata[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: braid-installer
spec:
  policyName: braid-installer
  validationActions: [Deny]
{{- end }}

{{- if eq (toString .Values.delivery) "dra" }}
{{- if .Values.autoscaler.enabled }}
{{- fail "delivery: dra cannot be used with autoscaler.enabled, because autoscalers do not know the slots of a new node; set delivery to device-plugin" }}
{{- end }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: tranche
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  selectors:
    - cel: {expression: device.driver == 'tranche.dev'}
---
{{- else if .Values.pods.keepSchedulers }}
{{- fail "pods.keepSchedulers needs delivery: dra, because only then does a pod wait on its node for its card; set delivery to dra" }}
{{- end }}
# The kubelet gives a claim's devices to every pod that the claim is reserved for, without asking the
# agent again. Pods keep their claims after a change to the device plugin, so this policy always stays.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tranche-claims
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
  matchConditions:
    - name: has-a-slot
      expression: object.?status.?allocation.?devices.?results.orValue([]).exists(result, result.driver == 'tranche.dev')
  validations:
    - expression: >-
        size(object.status.?reservedFor.orValue([])) <= 1 && object.status.?reservedFor.orValue([]).all(pod,
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.uid == pod.uid))
      message: >-
        a claim for the device class tranche is only for the pod that Tranche added it to; ask for GPU memory
        with the annotation tranche.dev/gpu-memory
      reason: Forbidden
---
{{ include "tranche.policyBinding" (dict "root" $ "name" "tranche-claims") }}

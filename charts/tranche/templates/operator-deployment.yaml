{{- /*
The scheduler's image follows the cluster's version. With no cluster to ask, Helm knows no kinds, and
reports the Kubernetes version that it was built for: 1.(N+15) for Helm 3.N, and 1.(N+34) for Helm 4.N.
A scheduler must not be newer than its API server, so such a guess gives way to the oldest supported
release.
*/}}
{{- $kubeVersion := semver .Capabilities.KubeVersion.Version }}
{{- $helmVersion := semver .Capabilities.HelmVersion.Version }}
{{- $builtFor := printf "v1.%d.0" (add $helmVersion.Minor (eq $helmVersion.Major 3 | ternary 15 34)) }}
{{- $isGuess := and (eq .Capabilities.KubeVersion.Version $builtFor) (not (.Capabilities.APIVersions.Has "apps/v1/Deployment")) }}
{{- $defaultTag := printf "v%d.%d.%d" $kubeVersion.Major $kubeVersion.Minor $kubeVersion.Patch }}
{{- if and $isGuess (gt $kubeVersion.Minor 34) }}
  {{- $defaultTag = "v1.34.3" }}
{{- end }}
{{- $schedulerTag := .Values.scheduler.image.tag | default $defaultTag }}
{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" }}
{{- $annotations := dict
  "kubectl.kubernetes.io/default-container" "operator"
  "checksum/scheduler" (include (print .Template.BasePath "/scheduler-configmap.yaml") . | sha256sum)
}}
{{- $maxSurge := dig "updateStrategy" "rollingUpdate" "maxSurge" "25%" .Values.operator }}
{{- $maxUnavailable := dig "updateStrategy" "rollingUpdate" "maxUnavailable" "25%" .Values.operator }}
{{- if and (has (toJson $maxSurge) (list "0" "\"0%\"")) (has (toJson $maxUnavailable) (list "0" "\"0%\"")) }}
  {{- fail "operator.updateStrategy.rollingUpdate: maxSurge and maxUnavailable cannot both be 0" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tranche-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" "operator" | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $maxSurge | toJson }}
      maxUnavailable: {{ $maxUnavailable | toJson }}
  template:
    metadata:
      {{- include "tranche.podMetadata" (dict "root" $ "component" "operator" "values" .Values.operator "annotations" $annotations) | nindent 6 }}
    spec:
      {{- include "tranche.podSettings" (dict "root" $ "values" .Values.operator "tolerations" (list $contested)) | nindent 6 }}
      {{- include "tranche.operatorIdentity" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          # Nodes that are cordoned or tainted do not count, so if only one node is left it takes every replica.
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          # Nor do the replicas that an upgrade is about to remove.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "tranche.selectorLabels" "operator" | nindent 14 }}
        {{- $ownPods := dict "matchLabels" (include "tranche.selectorLabels" "operator" | fromYaml) }}
        {{- range .Values.operator.topologySpreadConstraints }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $ownPods) | toJson }}
        {{- end }}
      containers:
        - name: operator
          {{- include "tranche.containerSettings" . | nindent 10 }}
          {{- include "tranche.restrictedSecurityContext" . | nindent 10 }}
          resources: {{ toJson .Values.operator.resources }}
          # A leader that hangs stops all placement, so it is restarted after 10 s.
          livenessProbe:
            httpGet: {port: health, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
            terminationGracePeriodSeconds: 2
          args:
            - operator
            - "--webhook-address=[::]:{{ .Values.webhook.port }}"
            {{- include "tranche.operatorFlags" . | trim | nindent 12 }}
          env:
            - {name: TRANCHE_LOG, value: {{ .Values.logLevel }}}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhook.port }}}
            - {name: health, containerPort: 8080}
          lifecycle:
            # API servers keep calling a replica for a moment after it has left the Service.
            preStop: {sleep: {seconds: 3}}
        - name: scheduler
          {{- if and $isGuess (not .Values.scheduler.image.tag) }}
          # The cluster's Kubernetes version is not known. Pass --kube-version, or set scheduler.image.tag.
          {{- end }}
          image: {{ print .Values.scheduler.image.repository ":" $schedulerTag | quote }}
          {{- include "tranche.restrictedSecurityContext" . | nindent 10 }}
          command: [kube-scheduler, --config=/etc/tranche/scheduler.yaml, --authentication-skip-lookup]
          resources: {{ toJson .Values.scheduler.resources }}
          startupProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /livez}
            periodSeconds: 1
            failureThreshold: 120
          # This goes through the operator, so that a scheduler whose operator is down gives up the Lease.
          livenessProbe:
            httpGet: {port: 8080, path: /livez/scheduler}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
            terminationGracePeriodSeconds: 2
          volumeMounts:
            - {name: scheduler, mountPath: /etc/tranche, readOnly: true}
      volumes:
        - {name: scheduler, configMap: {name: tranche-scheduler}}

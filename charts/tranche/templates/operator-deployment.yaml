{{- $version := semver .Capabilities.KubeVersion.Version }}
{{- /* With no cluster to ask, Helm knows no kinds, and gives the version that it was itself built for. */}}
{{- $helm := semver .Capabilities.HelmVersion.Version }}
{{- $builtFor := printf "v1.%d.0" (add $helm.Minor (eq $helm.Major 3 | ternary 15 34)) }}
{{- $isGuess := and (eq .Capabilities.KubeVersion.Version $builtFor) (not (.Capabilities.APIVersions.Has "apps/v1/Deployment")) }}
{{- $release := printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch }}
{{- /* A scheduler must not be newer than its API server, so a guess gives way to the oldest release. */}}
{{- if and $isGuess (gt $version.Minor 34) }}{{ $release = "v1.34.3" }}{{ end }}
{{- $schedulerTag := .Values.scheduler.image.tag | default $release }}
{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" }}
{{- /* A leader that hangs stops all placement, so it gets 10 s. */}}
{{- $liveness := dict "httpGet" (dict "port" "health" "path" "/livez") "periodSeconds" 2 "timeoutSeconds" 2 "failureThreshold" 5 "terminationGracePeriodSeconds" 2 }}
apiVersion: apps/v1
kind: Deployment
{{ include "tranche.metadata" (list . "tranche-operator" true) }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{ include "tranche.selector" "operator" }}
  template:
    metadata:
      labels: {{ include "tranche.selector" "operator" }}
      annotations:
        kubectl.kubernetes.io/default-container: operator
        checksum/scheduler: {{ include (print .Template.BasePath "/scheduler-configmap.yaml") . | sha256sum }}
    spec:
      {{- include "tranche.podSettings" (list . .Values.operator $contested) | nindent 6 }}
      serviceAccountName: tranche-operator
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          # Nodes that are cordoned or tainted do not count, so one open node takes every replica.
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          # Nor do the replicas that an upgrade is about to remove.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{ include "tranche.selector" "operator" }}
      containers:
        - name: operator
          {{- include "tranche.containerSettings" (list . .Values.operator $liveness) | nindent 10 }}
          {{- include "tranche.restricted" . | nindent 10 }}
          args:
            - operator
            - --webhook-address=0.0.0.0:{{ .Values.webhook.port }}
            - --certificate-lifetime={{ .Values.webhook.certificateLifetime }}
            {{- if .Values.webhook.certManager.enabled }}
            - --tls-secret=tranche-tls
            {{- end }}
            - --evict-for-driver-upgrade={{ .Values.operator.evictForDriverUpgrade }}
            {{- if dig "driverUpgrade" "force" false .Values.operator }}
            - --driver-upgrade-force
            {{- end }}
            {{- if dig "driverUpgrade" "deleteEmptyDir" false .Values.operator }}
            - --driver-upgrade-delete-empty-dir
            {{- end }}
            {{- with .Values.operator.evictFromFailedCardAfter }}
            - --evict-from-failed-card-after={{ . }}
            {{- end }}
            - --pod-allocator={{ .Values.pods.allocator }}
            - --pod-policy={{ .Values.pods.policy }}
            {{- if .Values.autoscaler.enabled }}
            - --autoscaler
            {{- end }}
            {{- range .Values.pods.replaceSchedulers }}
            - {{ print "--replace-scheduler=" . | quote }}
            {{- end }}
            {{- range list "hami" "kai" "volcano" "aliyun" }}
            {{- if get $.Values.peers . }}
            - --peer={{ . }}
            {{- end }}
            {{- end }}
            {{- with .Values.peers }}
            - --hami-bare-gpus={{ .hamiBareGpus }}
            - --hami-memory-factor={{ int .hamiMemoryFactor }}
            - --volcano-memory-factor={{ int .volcanoMemoryFactor }}
            - --aliyun-memory-factor={{ hasPrefix "G" .aliyunMemoryUnit | ternary 1024 1 }}
            {{- end }}
            {{- range append (.Values.pods.tolerations | default list) $contested }}
            - {{ print "--pod-toleration=" (toJson .) | quote }}
            {{- end }}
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
          # The cluster's release is not known. Pass --kube-version, or set scheduler.image.tag.
          {{- end }}
          image: {{ print .Values.scheduler.image.repository ":" $schedulerTag | quote }}
          {{- include "tranche.restricted" . | nindent 10 }}
          command: [kube-scheduler, --config=/etc/tranche/scheduler.yaml, --authentication-skip-lookup]
          resources: {{ toJson .Values.scheduler.resources }}
          startupProbe:
            httpGet: {scheme: HTTPS, port: 10259, path: /livez}
            periodSeconds: 1
            failureThreshold: 120
          # Through the operator, so that a scheduler whose operator is away gives up the Lease.
          livenessProbe: {{ set (deepCopy $liveness) "httpGet" (dict "port" 8080 "path" "/livez/scheduler") | toJson }}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/tranche, readOnly: true}
      volumes:
        - {name: scheduler, configMap: {name: tranche-scheduler}}
{{- if gt (int .Values.operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "tranche.metadata" (list . "tranche-operator" true) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "tranche.selector" "operator" }}
{{- end }}

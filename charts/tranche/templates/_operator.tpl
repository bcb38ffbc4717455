{{/* What the operator's pods have in common with the webhook's, if that has pods of its own. */}}

{{- define "tranche.operatorIdentity" -}}
serviceAccountName: tranche-operator
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "tranche.operatorFlags" -}}
{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" -}}
{{- $lifetime := .Values.webhook.certificateLifetime -}}
{{- $unit := get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) (regexFind "[smhd]" $lifetime) -}}
{{- $seconds := mul (regexFind "[0-9]+" $lifetime | atoi) $unit -}}
{{- if or (lt $seconds 20) (gt $seconds (mul 3650 86400)) -}}
  {{- fail "webhook.certificateLifetime must be from 20s to 3650days" -}}
{{- end }}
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
{{- with .Values.elastic }}
{{- with .maxOversubscription }}
- --max-oversubscription={{ . }}
{{- end }}
{{- with .turnSeconds }}
- --turn-seconds={{ int . }}
{{- end }}
{{- with .evictWithNoRoomAfter }}
- --evict-with-no-room-after={{ . }}
{{- end }}
{{- end }}
{{- with .Values.delivery }}
- --delivery={{ . }}
{{- end }}
- --pod-allocator={{ .Values.pods.allocator }}
- --pod-policy={{ .Values.pods.policy }}
{{- with .Values.defaultQuota }}
- {{ print "--default-quota=" (toJson .) | quote }}
{{- end }}
{{- if .Values.autoscaler.enabled }}
- --autoscaler
{{- end }}
{{- range .Values.pods.replaceSchedulers }}
- {{ print "--replace-scheduler=" . | quote }}
{{- end }}
{{- range .Values.pods.keepSchedulers }}
- {{ print "--keep-scheduler=" . | quote }}
{{- end }}
{{- range list "hami" "kai" "volcano" "aliyun" }}
{{- if get $.Values.peers . }}
- --peer={{ . }}
{{- end }}
{{- end }}
{{- with .Values.peers }}
{{- if .compute }}
- --peer-compute
{{- end }}
- --hami-bare-gpus={{ .hamiBareGpus }}
- --hami-memory-factor={{ int .hamiMemoryFactor }}
- --volcano-memory-factor={{ int .volcanoMemoryFactor }}
- --aliyun-memory-factor={{ hasPrefix "G" .aliyunMemoryUnit | ternary 1024 1 }}
{{- end }}
{{- range append (.Values.pods.tolerations | default list) $contested }}
- {{ print "--pod-toleration=" (toJson .) | quote }}
{{- end }}
{{- end }}

{{/* The components whose pods serve metrics, separated by spaces. */}}
{{- define "tranche.components" -}}
operator node{{ if .Values.webhook.hostNetwork }} webhook{{ end }}
{{- end }}

{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" }}
{{- $startup := dict "key" "startup-taint.cluster-autoscaler.kubernetes.io/tranche" "operator" "Exists" }}
{{- $updateType := dig "updateStrategy" "type" "RollingUpdate" .Values.node }}
{{- /* Running pods mount files from the old folder, and a new agent would not look after those. */}}
{{- range dig "spec" "template" "spec" "volumes" list (lookup "apps/v1" "DaemonSet" .Release.Namespace "tranche-node") }}
  {{- if and (eq .name "state") (ne (clean .hostPath.path) (clean $.Values.node.stateDir)) }}
    {{- $former := .hostPath.path }}
    {{- range (lookup "tranche.dev/v1alpha1" "GpuNode" "" "").items }}
      {{- $node := .metadata.name }}
      {{- range dig "status" "pods" list . }}
        {{- if lookup "v1" "Pod" .namespace .name }}
          {{- fail (printf "node.stateDir cannot change from %s while pods have shares, such as %s/%s on %s; delete them first" $former .namespace .name $node) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tranche-node
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tranche.selectorLabels" "node" | nindent 6 }}
  updateStrategy:
    type: {{ $updateType }}
    {{- if eq $updateType "RollingUpdate" }}
    # Two agents on one node would compete for the device plugin's socket, so there is no surge.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ dig "updateStrategy" "rollingUpdate" "maxUnavailable" "10%" .Values.node | toJson }}
    {{- end }}
  template:
    metadata:
      {{- include "tranche.podMetadata" (dict "root" $ "component" "node" "values" .Values.node "annotations" dict) | nindent 6 }}
    spec:
      {{- include "tranche.podSettings" (dict "root" $ "values" .Values.node "tolerations" (list $contested $startup)) | nindent 6 }}
      serviceAccountName: tranche-node
      # NVML identifies processes by their PIDs on the node.
      hostPID: true
      containers:
        - name: agent
          {{- include "tranche.containerSettings" . | nindent 10 }}
          resources: {{ toJson .Values.node.resources }}
          livenessProbe:
            httpGet: {port: health, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          args:
            - node
            - --injection={{ .Values.node.injection }}
            {{- with .Values.delivery }}
            - --delivery={{ . }}
            {{- end }}
            - --managed-memory={{ .Values.enforcement.managedMemory }}
            - --evict={{ .Values.enforcement.evict }}
            {{- if .Values.enforcement.driverLimit }}
            - --driver-limit
            {{- end }}
            {{- with dig "elastic" "turnSeconds" "" .Values.AsMap }}
            - --turn-seconds={{ int . }}
            {{- end }}
            - {{ print "--reserve=" .Values.node.reserve | quote }}
            - {{ print "--state-dir=" .Values.node.stateDir | quote }}
            {{- range .Values.node.cards }}
            - --card={{ . }}
            {{- end }}
            {{- with .Values.node.kubeletDir }}
            - {{ print "--kubelet-dir=" . | quote }}
            {{- end }}
            {{- with .Values.node.driverRoot }}
            - {{ print "--driver-root=" . | quote }}
            {{- end }}
          env:
            - {name: TRANCHE_LOG, value: {{ .Values.logLevel }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: health, containerPort: 8080}
          securityContext:
            # The agent opens every card itself, without the NVIDIA container runtime.
            privileged: true
            runAsUser: 0
            # Its files then have no SELinux category, so other containers can read them.
            seLinuxOptions: {level: s0}
            readOnlyRootFilesystem: true
          volumeMounts:
            # A driver container may mount its files after the agent has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The agent passes cgroups to NVML by their paths on the node.
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            # For the DRA driver, which pods can still need after a change to the device plugin.
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            # The agent mounts a small file system for each ledger, which the container runtime must see.
            - {name: state, mountPath: {{ .Values.node.stateDir | quote }}, mountPropagation: Bidirectional}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - name: registry
          hostPath:
            path: {{ print (.Values.node.kubeletDir | default "/var/lib/kubelet") "/plugins_registry" | clean | quote }}
            type: DirectoryOrCreate
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ .Values.node.stateDir | quote }}, type: DirectoryOrCreate}}

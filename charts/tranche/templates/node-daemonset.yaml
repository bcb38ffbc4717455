{{- $contested := dict "key" "tranche.dev/contested" "operator" "Exists" }}
{{- $startup := dict "key" "startup-taint.cluster-autoscaler.kubernetes.io/tranche" "operator" "Exists" }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "tranche.metadata" (list . "tranche-node" true) }}
spec:
  selector:
    matchLabels: {{ include "tranche.selector" "node" }}
  updateStrategy:
    # Two agents on one node would fight over the plugin's socket.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {{ include "tranche.selector" "node" }}
    spec:
      {{- include "tranche.podSettings" (list . .Values.node $contested $startup) | nindent 6 }}
      serviceAccountName: tranche-node
      # NVML names processes by their ids on the node.
      hostPID: true
      containers:
        - name: agent
          {{- include "tranche.containerSettings" (list . .Values.node) | nindent 10 }}
          args:
            - node
            - --injection={{ .Values.node.injection }}
            - --managed-memory={{ .Values.enforcement.managedMemory }}
            - --evict={{ .Values.enforcement.evict }}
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
            # It opens every card, with no help from the container runtime.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            # A driver container mounts its files after the agent may have started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # NVML is told of cgroups by their paths on the node.
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            # Each ledger is a small file system, which the container runtime must see.
            - {name: state, mountPath: {{ .Values.node.stateDir | quote }}, mountPropagation: Bidirectional}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: state, hostPath: {path: {{ .Values.node.stateDir | quote }}, type: DirectoryOrCreate}}

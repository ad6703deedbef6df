{{- $pools := dict }}
{{- range $pool, $changes := .Values.pools | default (dict "" dict) }}
{{- $_ := set $pools $pool (mustMergeOverwrite (deepCopy $.Values.agent) $changes) }}
{{- end }}
{{- $machines := .Values.passthroughNodes | default dict }}
{{- if $machines.enabled }}
{{- if not (and $machines.nodeSelector (or .Values.pools .Values.agent.nodeSelector)) }}
{{- fail "set both passthroughNodes.nodeSelector and agent.nodeSelector, so that no node gets two agents" }}
{{- end }}
{{- if hasKey $pools "passthrough" }}
{{- fail "passthroughNodes makes the pool passthrough, so give yours another name" }}
{{- end }}
{{- $agent := deepCopy .Values.agent }}
{{- $_ := set $agent "nodeSelector" $machines.nodeSelector }}
{{- $_ := set $agent "extraArgs" (concat (list "--passthrough") ($agent.extraArgs | default list) ($machines.extraArgs | default list)) }}
{{- /* These nodes have no runtime of NVIDIA's. */}}
{{- $_ := set $agent "runtimeClassName" "" }}
{{- $_ := set $pools "passthrough" $agent }}
{{- end }}
{{- range $pool, $agent := $pools }}
{{- $plugins := $agent.devicePluginDir | default "/var/lib/kubelet/device-plugins" | clean }}
{{- $pluginsApart := not (hasPrefix (print (clean $agent.kubeletDir) "/") $plugins) }}
{{- $simulated := $agent.simulated.cards }}
{{- $simulation := print $agent.stateDir "-simulated" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-agent{{ with $pool }}-{{ . }}{{ end }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gpuslice.labels" "agent" | nindent 4 }}
spec:
  minReadySeconds: {{ $.Values.minReadySeconds }}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  selector:
    matchLabels:
      {{- include "gpuslice.labels" "agent" | nindent 6 }}
      gpuslice.io/pool: {{ quote $pool }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.labels" "agent" | nindent 8 }}
        gpuslice.io/pool: {{ quote $pool }}
    spec:
      serviceAccountName: agent
      priorityClassName: {{ $agent.priorityClassName | quote }}
      {{- include "gpuslice.pullSecrets" $ | nindent 6 }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # To measure containers, and to see when a deleted pod's processes have ended.
      hostPID: true
      # After an uninstall it stays until the pods with claims have ended. Otherwise it exits at once.
      terminationGracePeriodSeconds: 31536000
      nodeSelector: {{ merge (deepCopy $agent.nodeSelector) (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- if and $agent.gpuLabels (not (or $agent.nodeSelector $simulated)) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $agent.gpuLabels }}
              - matchExpressions: [{{ toJson . }}]
              {{- end }}
      {{- end }}
      containers:
        - name: agent
          {{- include "gpuslice.image" $ | nindent 10 }}
          command:
            {{- if $simulated }}
            - sh
            - -c
            - printf %s "$CARDS" >/tmp/cards.json && exec "$@"
            - sh
            - gpuslice
            - simulate
            - /tmp/cards.json
            - --driver={{ $agent.simulated.driver }}
            - --cdi-dir={{ last $agent.cdi.dirs }}
            - --
            {{- end }}
            - gpuslice
            - agent
          args:
            - --namespace={{ $.Release.Namespace }}
            - --daemon-set=gpuslice-agent{{ with $pool }}-{{ . }}{{ end }}
            - --policy={{ $.Values.policy }}
            - --metrics-address=[$(POD_IP)]:9481
            - --handover={{ $agent.handover }}
            - --cdi-kind={{ $agent.cdi.kind }}
            {{- range $agent.cdi.dirs }}
            - --cdi-dir={{ . }}
            {{- end }}
            {{- if eq $agent.handover "devices" }}
            {{- if toString $agent.dynamicMig }}
            {{- fail "agent.handover devices cannot give MIG instances, so leave agent.dynamicMig empty" }}
            {{- end }}
            {{- if eq (clean (print "/" $agent.driverRoot)) "/" }}
            {{- fail "agent.handover devices mounts agent.driverRoot into every GPU pod, so it must be a folder of the driver's own" }}
            {{- end }}
            - --driver-folder={{ $agent.driverRoot }}
            {{- end }}
            - --kubelet-dir={{ $agent.kubeletDir }}
            {{- with $agent.waitFor }}
            - {{ print "--wait-for=" . | quote }}
            {{- end }}
            - --state-dir={{ $agent.stateDir }}
            - --topology-policy={{ $agent.topologyPolicy }}
            - --headroom={{ $agent.headroom }}
            - --tenants={{ $agent.tenants }}
            - {{ print "--dynamic-mig=" $agent.dynamicMig | quote }}
            {{- if hasKey $.Values.metrics "podLabels" }}
            - --pod-labels={{ join "," $.Values.metrics.podLabels }}
            {{- end }}
            {{- with $agent.idleAfterSeconds }}
            - --idle-after={{ int . }}
            {{- end }}
            {{- if $agent.burst }}
            - --burst
            {{- end }}
            {{- if and (include "gpuslice.evicts" $) $agent.evictOverLimit }}
            {{- if $.Values.scheduler.evictOverLimit }}
            - --evict-over-limit
            {{- end }}
            - --evict-by=scheduler
            {{- else }}
            - --no-evict-over-limit
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # For `gpuslice doctor`, here and in the agent.
            - {name: GPUSLICE_HOST_ROOT, value: /proc/1/root}
            - {name: GPUSLICE_HANDOVER, value: {{ $agent.handover }}}
            - {name: GPUSLICE_CDI_KIND, value: {{ quote $agent.cdi.kind }}}
            - {name: GPUSLICE_CDI_DIRS, value: {{ join ":" $agent.cdi.dirs | quote }}}
            - {name: GPUSLICE_TOPOLOGY_POLICY, value: {{ $agent.topologyPolicy }}}
            - {name: GPUSLICE_KUBELET_DIR, value: {{ quote $agent.kubeletDir }}}
            - {name: GPUSLICE_DEVICE_PLUGIN_DIR, value: {{ quote $plugins }}}
            {{- if $simulated }}
            - {name: GPUSLICE_STATE_DIR, value: {{ quote $simulation }}}
            - name: CARDS
              value: {{ dict "nodes" (list (dict "name" "$(NODE_NAME)" "cards" $simulated)) | toJson | quote }}
            {{- else if $agent.driverRoot }}
            # Through the host's own mounts, so that a driver container's later one is seen.
            - {name: GPUSLICE_DRIVER_ROOT, value: {{ print "/proc/1/root" $agent.driverRoot | quote }}}
            {{- else }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9481}
          {{- $probes := include "gpuslice.probes" $ | fromYaml }}
          {{- range list $probes.startupProbe $probes.livenessProbe }}
          {{- $_ := set . "terminationGracePeriodSeconds" 30 }}
          {{- end }}
          {{- toYaml $probes | nindent 10 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          resources: {{ toJson $agent.resources }}
          # At the host's paths, which the agent passes on to the runtime.
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $agent.kubeletDir }}, mountPropagation: HostToContainer}
            {{- if $pluginsApart }}
            - {name: device-plugins, mountPath: {{ quote $plugins }}}
            {{- end }}
            # The runtime must see the small file systems that bound the usage files.
            - {name: state, mountPath: {{ quote $agent.stateDir }}, mountPropagation: Bidirectional}
            - {name: tmp, mountPath: /tmp}
            {{- range $at, $folder := $agent.cdi.dirs }}
            - {name: cdi-{{ $at }}, mountPath: {{ quote $folder }}}
            {{- end }}
            {{- if $simulated }}
            - {name: simulation, mountPath: {{ quote $simulation }}}
            - {name: cpus, mountPath: /sys/devices/system, readOnly: true}
            {{- end }}
      volumes:
        - name: kubelet
          hostPath: {path: {{ quote $agent.kubeletDir }}, type: Directory}
        {{- if $pluginsApart }}
        - name: device-plugins
          hostPath: {path: {{ quote $plugins }}, type: Directory}
        {{- end }}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        {{- range $at, $folder := $agent.cdi.dirs }}
        - name: cdi-{{ $at }}
          hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $simulated }}
        - name: simulation
          hostPath: {path: {{ quote $simulation }}, type: DirectoryOrCreate}
        - name: cpus
          hostPath: {path: /sys/devices/system, type: Directory}
        {{- end }}
{{- end }}

{{- /* An upgrade with --reuse-values has none of these values. */}}
{{- $policy := .Values.networkPolicy | default dict }}
{{- if ne (toString $policy.enabled) "false" }}
{{- range $component, $metrics := dict "scheduler" 9480 "agent" 9481 }}
{{- /* Policies add up, so rules that close nothing could only undo the operator's own. */}}
{{- $ingress := or (eq $component "scheduler") $policy.metricsFrom }}
{{- $egress := or $policy.apiServerTo $policy.apiServerPorts }}
{{- if or $ingress $egress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gpuslice-{{ $component }}, namespace: {{ $.Release.Namespace }}}
spec:
  podSelector:
    matchLabels: {{- include "gpuslice.labels" $component | nindent 6 }}
  policyTypes:
    {{- if $ingress }}
    - Ingress
    {{- end }}
    {{- if $egress }}
    - Egress
    {{- end }}
  {{- if $ingress }}
  ingress:
    # kubelet's probes use this port too, but no policy keeps a pod's own node out.
    - ports: [{protocol: TCP, port: {{ $metrics }}}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if eq $component "scheduler" }}
    # The name keeps the old replicas in reach while an upgrade changes the number.
    - ports: [{protocol: TCP, port: {{ $.Values.webhook.port }}}, {protocol: TCP, port: webhook}]
      {{- with $policy.webhookFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if $egress }}
  egress:
    - ports:
        {{- range $policy.apiServerPorts }}
        - {protocol: TCP, port: {{ int . }}}
        {{- else }}
        - {protocol: TCP}
        {{- end }}
      {{- with $policy.apiServerTo }}
      to: {{ toJson . }}
      {{- end }}
    # Some clusters, such as AKS, give pods the API server by name.
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.priorityQuota }}
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpuslice-critical-pods, namespace: {{ .Release.Namespace }}}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice}
  podMetricsEndpoints: [{port: metrics, honorLabels: true}]
{{- end }}
{{- if .Values.metrics.recordingRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpuslice-chargeback
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec: {{ .Files.Get "rules/chargeback.yaml" | fromYaml | toJson }}
{{- end }}

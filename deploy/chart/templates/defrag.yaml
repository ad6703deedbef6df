# `gpuslice defrag --apply` writes its request here, and the leading scheduler its progress.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuslice-defrag, namespace: {{ .Release.Namespace }}}
---
# What `gpuslice defrag --apply` needs. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-defrag, namespace: {{ .Release.Namespace }}}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-defrag], verbs: [get, patch]}

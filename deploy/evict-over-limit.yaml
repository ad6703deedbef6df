# For agents started with --evict-over-limit. It is apart because it covers every pod in the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-evict}
rules:
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-evict}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpuslice-evict"}
subjects: [{kind: ServiceAccount, name: agent, namespace: gpuslice}]

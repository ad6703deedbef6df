# The accounts that gpuslice runs under. protect-assignments.yaml names them too.
apiVersion: v1
kind: Namespace
metadata: {name: gpuslice}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: scheduler, namespace: gpuslice}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: agent, namespace: gpuslice}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-scheduler}
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  # To nominate nodes. Without it a long queue is only bound slower.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-agent}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  # To remove another system's resource once it stands at 0.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: read-heartbeats, namespace: gpuslice}
rules:
  # It writes on an agent's Lease to have kubelet steered to a NUMA node.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: write-heartbeats, namespace: gpuslice}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpuslice-scheduler"}
subjects: [{kind: ServiceAccount, name: scheduler, namespace: gpuslice}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpuslice-agent"}
subjects: [{kind: ServiceAccount, name: agent, namespace: gpuslice}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: read-heartbeats, namespace: gpuslice}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "read-heartbeats"}
subjects: [{kind: ServiceAccount, name: scheduler, namespace: gpuslice}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: write-heartbeats, namespace: gpuslice}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "write-heartbeats"}
subjects: [{kind: ServiceAccount, name: agent, namespace: gpuslice}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-kube-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{kind: ServiceAccount, name: scheduler, namespace: gpuslice}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuslice-volume-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects: [{kind: ServiceAccount, name: scheduler, namespace: gpuslice}]

# What `gpuslice top`, `explain`, `dashboard` and `show-gpus` need. It shows every pod's spec, so give
# it only to those who may see that:
#
#   kubectl create clusterrolebinding gpu-viewers --clusterrole gpuslice-viewer --group GROUP
#   kubectl create rolebinding gpu-viewers -n gpuslice --role gpuslice-viewer --group GROUP
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuslice-viewer}
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuslice-viewer, namespace: gpuslice}
rules:
  # The agents report usage on their Leases.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}

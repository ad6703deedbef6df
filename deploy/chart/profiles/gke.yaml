# GKE Standard has neither NVIDIA's runtime nor a CDI spec.
priorityQuota: true
agent:
  handover: devices
  driverRoot: /home/kubernetes/bin/nvidia

# Beside NVIDIA's GPU Operator 26.7 or later, installed with devicePlugin.enabled=false.
# The CDI spec that names cards was its plugin's, so NVIDIA's runtime describes each card itself.
gpuPods:
  runtimeClassName: nvidia
agent:
  handover: runtime-cdi
  driverRoot: /run/nvidia/driver # / if the driver is the host's own
  waitFor: /run/nvidia/validations/toolkit-ready
  nodeSelector:
    # Before it replaces the driver, the Operator waits for the pods that select this to leave.
    nvidia.com/gpu.deploy.client: "true"
    # Nodes for virtual machines have the first label too, but not this one.
    nvidia.com/gpu.deploy.gpu-feature-discovery: "true"
# To use it, set passthroughNodes.enabled=true, and the Operator's sandboxDevicePlugin.enabled=false.
passthroughNodes:
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
    nvidia.com/gpu.deploy.sandbox-device-plugin: "true"

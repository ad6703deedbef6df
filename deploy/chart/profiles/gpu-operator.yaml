# Beside NVIDIA's GPU Operator 25.10 to 26.3, installed with devicePlugin.enabled=false.
# The CDI spec that names cards was its plugin's, so NVIDIA's runtime describes each card itself.
gpuPods:
  runtimeClassName: nvidia
agent:
  handover: runtime-cdi
  driverRoot: /run/nvidia/driver # / if the driver is the host's own
  waitFor: /run/nvidia/validations/toolkit-ready
  # The Operator changes this label while it replaces the driver, which the agent would keep open.
  nodeSelector: {nvidia.com/gpu.deploy.gpu-feature-discovery: "true"}
# To use it, set passthroughNodes.enabled=true, and the Operator's sandboxDevicePlugin.enabled=false.
passthroughNodes:
  nodeSelector: {nvidia.com/gpu.deploy.sandbox-device-plugin: "true"}

# Beside NVIDIA's GPU Operator with CDI off, as before 25.10, and devicePlugin.enabled=false.
agent:
  handover: env
  driverRoot: /run/nvidia/driver # / if the driver is the host's own
  waitFor: /run/nvidia/validations/toolkit-ready
  # The Operator changes this label while it replaces the driver, which the agent would keep open.
  nodeSelector: {nvidia.com/gpu.deploy.gpu-feature-discovery: "true"}
# To use it, set passthroughNodes.enabled=true, and the Operator's sandboxDevicePlugin.enabled=false.
passthroughNodes:
  nodeSelector: {nvidia.com/gpu.deploy.sandbox-device-plugin: "true"}

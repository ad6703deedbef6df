# AKS node pools with its driver, where NVIDIA's runtime is the default.
gpuPods:
  tolerate: [nvidia.com/gpu, sku]
agent:
  handover: env

# The NVIDIA AMI of Amazon Linux 2023, where NVIDIA's runtime is the default.
agent:
  handover: env

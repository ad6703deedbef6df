# Bottlerocket writes a CDI spec at boot, and ignores NVIDIA_VISIBLE_DEVICES unless privileged.
agent:
  driverRoot: ""

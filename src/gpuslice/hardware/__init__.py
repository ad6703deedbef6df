"""Cards as NVML, sysfs and nvidia-smi describe them."""

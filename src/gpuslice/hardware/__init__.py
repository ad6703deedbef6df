"""Cards as the driver, the kernel and saved `nvidia-smi` output describe them.

It may import `files` and `core`.
"""

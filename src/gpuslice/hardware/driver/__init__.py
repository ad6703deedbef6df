"""Asking this machine's NVIDIA driver, through NVML.

It may import the modules beside it in `hardware`, `files` and `core`.
"""

"""Dialects that are served only where the operator names them.

Their systems schedule more than GPUs, and so often stay installed beside gpuslice.
"""

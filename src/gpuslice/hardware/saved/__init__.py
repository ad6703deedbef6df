"""Reading saved output of `nvidia-smi`.

It may import the modules beside it in `hardware`, `files` and `core`.
"""

"""What a pod asks for, in our words or another system's. Only this package reads GPU limits.

It may import `kube`, `hardware`, `files` and `core`.
"""

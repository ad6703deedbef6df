"""The Python side of the simulated driver.

It may import `kube`, `hardware`, `files` and `core`.
"""

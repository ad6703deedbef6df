"""The Python side of the limiter: where its library is, and the files that it reads and writes.

It may import `kube`, `hardware`, `files` and `core`.
"""

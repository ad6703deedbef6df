"""Kubernetes objects, our annotations on them, and the client for the API server.

It may import `files` and `core`.
"""

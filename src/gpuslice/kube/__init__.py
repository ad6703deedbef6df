"""Kubernetes objects, our annotations on them, and access to the API server."""

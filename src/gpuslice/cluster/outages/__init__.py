"""Nodes and cards that are out of service, as Kubernetes tells it."""

"""Kubernetes' side of defragmenting: which pods may move, where to, and how that is asked for."""

"""Changing a running pod's share: what it may become, how far that has got, and its turn."""

"""Checks of a machine or a cluster, each finding with its fix. Nothing here changes anything."""

"""Checks of a node that cannot be made from outside it, for the agent and `doctor --local`.

Of `agent` it may import `kubelet_files`.
"""

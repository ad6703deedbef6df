"""Speaking kubelet's device plugin API.

It may import all of `agent` but `service`.
"""

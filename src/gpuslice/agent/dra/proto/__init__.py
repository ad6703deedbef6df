"""The messages of kubelet's DRA API, whose code `make proto` generates.

It imports nothing of ours.
"""

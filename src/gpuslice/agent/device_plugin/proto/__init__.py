"""The messages that we exchange with kubelet, whose code `make proto` generates.

It imports nothing of ours.
"""

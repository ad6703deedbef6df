"""The ledger of cards, and the decisions about where a pod goes.

It is pure: no I/O, no clock and no Kubernetes. It imports no other package.
"""

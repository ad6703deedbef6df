"""Choosing the pods that must end so that a more important one fits, by Kubernetes' conventions.

It may import `index`, `placing`, `ledger` and `model`.
"""

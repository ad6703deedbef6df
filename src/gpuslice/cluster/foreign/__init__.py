"""Pods that another system placed, and that system's records of cards.

It may import `holdings` and `quotas`, and `dialects` and what that may.
"""

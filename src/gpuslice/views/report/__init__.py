"""The card-time of a period, read from Prometheus, and its cost.

It imports nothing else of `views`.
"""

"""The admission webhook, and its certificates.

It imports nothing else of `scheduler`.
"""

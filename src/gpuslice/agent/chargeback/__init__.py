"""Counting the card-time that each pod books and uses.

Of `agent` it may import `usage` and what that may.
"""

"""Who holds what on each card.

It may import `model`.
"""

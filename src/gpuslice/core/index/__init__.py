"""An index of free room, so that placement need not look at every node.

It may import `placing`, `ledger` and `model`.
"""

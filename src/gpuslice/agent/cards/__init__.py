"""This node's cards: their sizes, health and MIG instances.

Of `agent` it may import `grants` and `processes`.
"""

"""Results as text, tables, JSON and pictures.

Of `cli` it may import `output` and `own_cards`.
"""

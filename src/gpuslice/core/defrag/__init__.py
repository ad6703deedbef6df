"""Planning the moves that free whole cards or nodes, or make room for a waiting pod.

It decides nothing about which pods may move, and evicts nobody: its callers do both.
"""

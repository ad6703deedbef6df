"""`plan`, `audit` and `replay`: placement on files and snapshots, which changes nothing.

It may import `cluster` and what that may.
"""

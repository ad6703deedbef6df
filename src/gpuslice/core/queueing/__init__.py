"""Whose turn it is: the queue of waiting pods, and the cycle that serves it.

It may import the rest of `core`, but for `defrag`.
"""

"""The default policy, which learns from recent requests what free room is worth.

It may import all of `core` but `refusals` and `placer`.
"""

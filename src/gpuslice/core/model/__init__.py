"""The things that everything else talks about: cards, requests, grants and sizes.

It imports no other package.
"""

"""One picture of a cluster's nodes and pods, for the scheduler and for every command.

It makes no call itself. It may import `dialects` and what that may.
"""

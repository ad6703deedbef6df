"""`gpuslice run`: sharing the cards of one machine, with no cluster and no daemon.

It may import `cluster` and what that may.
"""

"""`gpuslice agent`, which runs on each node, checks every grant again and hands cards over.

It may import `cluster` and what that may.
"""

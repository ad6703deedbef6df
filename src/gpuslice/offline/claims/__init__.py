"""Dynamic Resource Allocation in a snapshot.

Its objects as files and a live cluster give them, and the claims of pods that are only planned.
"""

"""`gpuslice scheduler`, which admits GPU pods and chooses their cards.

It may import `cluster` and what that may.
"""

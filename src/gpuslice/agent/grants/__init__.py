"""What each pod on this node may have, and the records of that.

It imports nothing else of `agent`.
"""

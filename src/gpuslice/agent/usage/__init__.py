"""Measuring what containers use, and acting on those that use too much.

Of `agent` it may import `container` and what that may.
"""

"""The command line.

It may import every package. Commands import what they need when they run, so it starts fast.
"""

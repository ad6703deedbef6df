"""Reading the files that people hand us, and writing our own.

It may import `core`.
"""

"""A module for each command: its flags, and the call that does the work.

It may import all of `cli` but `app`.
"""

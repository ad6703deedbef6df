"""Checks of a machine or a cluster, each finding with its fix. They change nothing.

It imports nothing else of `views`.
"""

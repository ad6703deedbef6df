"""Saying why a pod has no place.

It may import all of `core` but `placer`.
"""

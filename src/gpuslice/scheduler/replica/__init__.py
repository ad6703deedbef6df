"""Running as one of several replicas: leading, starting up and staying small.

It imports nothing else of `scheduler`.
"""

"""Running as one of several replicas: leading, starting up and staying small.

Of `scheduler` it may import only `queue`.
"""

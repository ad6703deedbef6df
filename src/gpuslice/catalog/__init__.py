"""What clouds offer: built-in specifications, and prices from SkyPilot's catalog.

It may import `cluster` and what that may.
"""

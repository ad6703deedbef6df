"""The read-only web page.

Of `views` it may import `overview`.
"""

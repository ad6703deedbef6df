"""Who has which card, what they use of it, and who waits.

It imports nothing else of `views`.
"""

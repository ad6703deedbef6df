"""Who has which card, what they use of it, and who waits: the facts behind the views."""

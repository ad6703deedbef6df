"""The device plugin: the second guard, and the one that hands cards to containers."""

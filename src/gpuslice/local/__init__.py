"""Sharing the cards of one machine, with no cluster and no daemon."""

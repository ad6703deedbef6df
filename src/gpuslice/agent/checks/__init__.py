"""Checks of a node that cannot be made from outside it. The agent and `doctor --local` run them."""

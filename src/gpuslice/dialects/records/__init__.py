"""What other systems have written down: a node's cards, and which pod they put on which."""

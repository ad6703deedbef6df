"""What a pod asks for and what it holds. Nothing above this package reads a pod's limits."""

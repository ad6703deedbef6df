"""The ResourceClaims of the pods that we bind: following them, and writing their allocations."""

"""Moving pods in a replay."""

"""The Python side of the simulated driver."""

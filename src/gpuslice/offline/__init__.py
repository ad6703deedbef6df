"""Placement on files and snapshots, changing nothing."""

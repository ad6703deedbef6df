"""Changing the share of a job that is running."""

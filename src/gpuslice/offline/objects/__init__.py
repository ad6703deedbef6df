"""A command's manifests taken together: who owns or scales whom, and what was not planned."""

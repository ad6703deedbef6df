"""YAML, JSON and Helm's output, read as kubectl would. Others use them through `documents`."""

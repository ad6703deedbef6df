"""The ways in which a pod reaches the scheduler to be placed.

It may import all of `scheduler` but `watches`, `metrics` and `service`.
"""

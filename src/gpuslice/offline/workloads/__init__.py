"""The pods and PodGroups that each kind of workload's controller would create.

To add a kind, write its shape and a function from that to `Made`, and list them in `kinds.py`.
"""

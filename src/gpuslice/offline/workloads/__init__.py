"""The pods and PodGroups that each kind of workload's controller would create.

A kind is a row in `kinds.py`. One that is more than copies of a template also has a function from
`Workload` to `Made`.
"""

"""The two ways in which a pod gets bound: by us alone, or through kube-scheduler.

It may import all of `scheduler` but `watches`, `metrics` and `service`.
"""

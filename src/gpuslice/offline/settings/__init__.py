"""The objects that are neither nodes nor pods, and bear on where pods go.

PriorityClasses, disruption budgets, quotas and namespaces, from files or from a live cluster.
"""

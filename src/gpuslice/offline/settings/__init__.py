"""The objects that are neither nodes nor pods, and bear on where pods go.

PriorityClasses, disruption budgets, quotas, namespaces and PodGroups, from files or a live cluster.
"""

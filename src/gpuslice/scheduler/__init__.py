"""The admission webhook and the kube-scheduler extender."""

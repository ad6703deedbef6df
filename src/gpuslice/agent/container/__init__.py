"""What is done to a container so that it has its cards and its limits.

It knows nothing of how kubelet asks. Of `agent` it may import `cards` and what that may.
"""

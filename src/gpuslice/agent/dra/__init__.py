"""The agent as a DRA plugin: kubelet asks it to prepare a pod's claims, and waits if it cannot.

It shares the guard, the container edits and the limiter with `device_plugin`, and may not import
that.
"""

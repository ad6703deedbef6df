"""Share NVIDIA GPUs between workloads, on one machine or on Kubernetes.

The public interface is the command line and the formats in docs/. No module here is public.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]

"""A real Kubernetes cluster on this machine, with gpuslice and simulated cards."""

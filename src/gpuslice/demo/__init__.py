"""A tour of gpuslice with real processes on simulated cards."""

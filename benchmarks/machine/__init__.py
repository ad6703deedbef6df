"""What `gpuslice run` costs on one machine."""

"""The facts behind `gpuslice defrag`: a plan on a snapshot, or the scheduler's own progress."""

"""Moving pods, one at a time, for `gpuslice defrag --apply` or because the operator has said so."""

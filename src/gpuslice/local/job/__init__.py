"""What `gpuslice run` turns into once its job is booked or queued.

    run ─┬─ witness
         └─ keeper ── command ── its children

Hundreds of these may wait at once, so they import only the standard library. The one exception is
`accounts`, which the keeper loads after the command has started.
"""

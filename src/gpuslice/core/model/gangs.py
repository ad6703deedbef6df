"""Pods that start together or not at all."""

from msgspec import Struct


class Gang(Struct, frozen=True):
    name: str  # unique in the cluster
    size: int  # the fewest members that may run
    timeout_seconds: float | None = None
    # The pod is the leader of a LeaderWorkerSet's group, whose workers may come only once it runs.
    leader_first: bool = False

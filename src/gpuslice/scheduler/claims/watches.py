"""The scheduler's watches of DRA's objects, which an older cluster does not have."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpuslice.cluster.state import ClusterState
from gpuslice.kube import claims
from gpuslice.kube.watch import OptionalWatch, Stored

T = TypeVar("T", bound=Stored)


def claim_watches(
    cluster: ClusterState, on_news: Callable[[], None]
) -> Iterator[OptionalWatch[Any]]:
    def watch(
        path: str,
        shape: type[T],
        replace: Callable[[list[T]], None],
        see: Callable[[T], None],
        forget: Callable[[T], None],
        **selector: str,
    ) -> OptionalWatch[T]:
        def telling(change: Callable[[Any], None]) -> Callable[..., None]:
            def told(found: object, *_: float) -> None:
                change(found)
                on_news()

            return told

        return OptionalWatch(
            path=path,
            shape=shape,
            selector=selector,
            on_list=telling(replace),
            on_change=telling(see),
            on_delete=telling(forget),
        )

    known = cluster.claims
    of_claims = watch(
        claims.CLAIMS,
        claims.ResourceClaim,
        cluster.replace_claims,
        cluster.see_claim,
        cluster.forget_claim,
        labelSelector=f"!{claims.DELIVERY_LABEL}",
    )
    of_claims.on_absent = lambda is_absent: setattr(known, "is_served", not is_absent)
    yield of_claims
    yield watch(
        claims.TEMPLATES,
        claims.ResourceClaimTemplate,
        known.replace_templates,
        known.see_template,
        known.forget_template,
    )
    yield watch(
        claims.CLASSES,
        claims.DeviceClass,
        known.replace_classes,
        known.see_class,
        known.forget_class,
    )
    # Ours only repeat the agents' inventories.
    yield watch(
        claims.SLICES,
        claims.ResourceSlice,
        cluster.replace_slices,
        cluster.see_slice,
        cluster.forget_slice,
        fieldSelector=f"spec.driver!={claims.DRIVER}",
    )

"""What the webhook does to ResourceClaims and their templates.

With consumable capacity off, the API server drops a capacity after this and without a word. The
chart's admission policy comes later still, and refuses a claim with the mark and no capacity.
"""

from typing import Any

import msgspec

from gpuslice.cluster.claims.index import Claims
from gpuslice.core.model.errors import InputError
from gpuslice.dialects.dra.specs import asks_capacity
from gpuslice.kube.claims import ASKED_CAPACITY, DRIVER, ResourceClaim, ResourceClaimTemplate
from gpuslice.scheduler.webhook.mutate import Rules
from gpuslice.scheduler.webhook.patches import Admission, put

KINDS = ("ResourceClaim", "ResourceClaimTemplate")


def admit_claim(kind: str, original: dict[str, Any], claims: Claims) -> Admission:
    """Raises InputError or ValidationError."""
    if kind == "ResourceClaim":
        claim = msgspec.convert(original, ResourceClaim)
        metadata, spec = claim.metadata, claim.spec
    else:
        template = msgspec.convert(original, ResourceClaimTemplate)
        metadata, spec = template.metadata, template.spec.spec
    if flaw := claims.flaw_of(spec):
        raise InputError(flaw)
    is_ours = claims.is_ours(spec)
    if not (asks_capacity(spec) and (is_ours or claims.missing_class(spec))):
        return Admission()
    # The policy lets this pass. Should the class turn out to be ours, the claim's pods are refused.
    annotations = metadata.annotations | {ASKED_CAPACITY: "true" if is_ours else "unknown-class"}
    return Admission([put(annotations, "metadata", "annotations")])


def admit_allocation(namespace: str, rules: Rules) -> Admission:
    """For cards that another scheduler gives to a claim. Raises InputError."""
    if not rules.is_ready():
        raise InputError("gpuslice has not read the GPU quotas yet")
    if rules.quotas.limits(namespace):
        raise InputError(
            f"only gpuslice can keep to the GPU quota of namespace {namespace}; give the pod "
            f"the schedulerName {rules.scheduler_name}, and the claim the class {DRIVER}"
        )
    return Admission()

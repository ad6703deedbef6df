"""What the API server would refuse in the way that a pod lists its claims."""

from gpuslice.kube.objects import Pod

_LIST = "spec.resourceClaims"


def flaw_in_claims(pod: Pod) -> str | None:
    names: list[str] = []
    for each in pod.spec.resource_claims:
        if not each.name:
            return f"{_LIST} has an entry with no name"
        if each.name in names:
            return f"{_LIST} has the name {each.name} twice"
        if each.resource_claim_name and each.resource_claim_template_name:
            return (
                f"in {_LIST}, {each.name} has both resourceClaimName and "
                "resourceClaimTemplateName; keep one"
            )
        if not (each.resource_claim_name or each.resource_claim_template_name):
            return (
                f"in {_LIST}, {each.name} has neither resourceClaimName nor "
                "resourceClaimTemplateName; put one beside its name, and not under `source`"
            )
        names.append(each.name)
    for container, _ in pod.containers():
        for use in container.resources.claims:
            if not use.name:
                return f"container {container.name} has an entry with no name in resources.claims"
            if use.name not in names:
                known = f"; that has {', '.join(names)}" if names else ""
                return (
                    f"container {container.name} uses the claim {use.name}, which is not in "
                    f"{_LIST}{known}"
                )
    return None

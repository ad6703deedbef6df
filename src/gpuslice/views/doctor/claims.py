"""Which ways each node hands cards over, and DeviceClasses that take pods from gpuslice."""

from gpuslice.agent.checks.findings import Check, Finding, few
from gpuslice.dialects import native
from gpuslice.dialects.pods import FOREIGN_PREFIXES
from gpuslice.kube.annotations import Inventory
from gpuslice.kube.api import ApiError
from gpuslice.kube.claims import API_VERSION, DRIVER, DeviceClass
from gpuslice.views.doctor.asking import NOT_FOUND, REINSTALL, unanswered

DELIVERY = Check("delivery")
CLASSES = Check("device-classes")

Classes = list[DeviceClass] | ApiError


def lacks_dra(classes: Classes) -> bool:
    return isinstance(classes, ApiError) and classes.status == NOT_FOUND


def check_delivery(inventory: Inventory, classes: Classes) -> Finding:
    if inventory.claims:
        return DELIVERY.ok("It hands cards over by claim and by device plugin.")
    why = inventory.no_claims or "its agent is of an earlier release"
    if lacks_dra(classes):
        why = f"the API server does not serve {API_VERSION}"
    found = f"It hands cards over by device plugin only, since {why}."
    if lacks_dra(classes):
        return DELIVERY.ok(found)
    return DELIVERY.warning(
        found,
        "Mend that, or keep GPU pods off the node. Every pod that may run there goes through the "
        "device plugin, and so fails when its node reboots.",
    )


def check_classes(classes: Classes) -> list[Finding]:
    if lacks_dra(classes):
        return []
    if isinstance(classes, ApiError):
        return [unanswered(CLASSES, classes, "list deviceclasses")]
    by_resource: dict[str, list[str]] = {}
    for each in classes:
        if (name := each.spec.extended_resource_name).startswith(
            (native.PREFIX, *FOREIGN_PREFIXES)
        ):
            by_resource.setdefault(name, []).append(each.metadata.name)
    found = [
        CLASSES.problem(
            f"The DeviceClass {few(sorted(names))} has claimed {resource}, so Kubernetes can give "
            "pods with that limit a device that gpuslice has not chosen, and keeps those that "
            "also have another driver's claim off gpuslice's nodes.",
            "Remove its extendedResourceName.",
        )
        for resource, names in sorted(by_resource.items())
    ]
    if not any(each.metadata.name == DRIVER for each in classes):
        found.append(
            CLASSES.warning(f"There is no DeviceClass {DRIVER}, so no claim is served.", REINSTALL)
        )
    return found or [CLASSES.ok(f"{DRIVER} is there, and no class has claimed a GPU limit.")]

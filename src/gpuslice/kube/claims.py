"""The fields that we read of Dynamic Resource Allocation's objects, in `resource.k8s.io/v1`."""

from typing import Any

from msgspec import Struct, field

from gpuslice.core.model.units import Quantity
from gpuslice.kube.objects import Metadata, NodeSelector, Toleration

DRIVER = "gpuslice.io"  # the name of our DeviceClass too
NVIDIA_DRIVER = "gpu.nvidia.com"
HAMI_DRIVER = "hami-core-gpu.project-hami.io"
GPU_DRIVERS = (DRIVER, NVIDIA_DRIVER, HAMI_DRIVER)

API_VERSION = "resource.k8s.io/v1"
ROOT = f"/apis/{API_VERSION}"
CLAIMS = f"{ROOT}/resourceclaims"
TEMPLATES = f"{ROOT}/resourceclaimtemplates"
CLASSES = f"{ROOT}/deviceclasses"
SLICES = f"{ROOT}/resourceslices"

# On the claims that only hand over what a pod has asked for with limits.
DELIVERY_LABEL = "gpuslice.io/delivery"
DELIVERY_PREFIX = "gpuslice-delivery-"  # of their names
# On a claim or template that was sent with a capacity, which the API server may have dropped.
ASKED_CAPACITY = "gpuslice.io/asked-capacity"


def claims_path(namespace: str) -> str:
    return f"{ROOT}/namespaces/{namespace}/resourceclaims"


class _Object(Struct, rename="camel", omit_defaults=True):
    pass


class Cel(_Object):
    expression: str = ""


class Selector(_Object):
    cel: Cel = field(default_factory=Cel)


class CapacityRequests(_Object):
    requests: dict[str, Quantity] = {}


class ExactRequest(_Object):
    device_class_name: str = ""
    selectors: list[Selector] = []
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: list[Toleration] = []
    capacity: CapacityRequests | None = None


class DeviceRequest(_Object):
    name: str = ""
    exactly: ExactRequest | None = None
    first_available: list[ExactRequest] = []


class Constraint(_Object):
    requests: list[str] = []
    match_attribute: str = ""
    distinct_attribute: str = ""


class Opaque(_Object):
    driver: str = ""
    parameters: Any = None


class Config(_Object):
    requests: list[str] = []
    opaque: Opaque | None = None


class DeviceClaim(_Object):
    requests: list[DeviceRequest] = []
    constraints: list[Constraint] = []
    config: list[Config] = []


class ClaimSpec(_Object):
    devices: DeviceClaim = field(default_factory=DeviceClaim)


class Result(_Object):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, Quantity] = {}


class Results(_Object):
    results: list[Result] = []
    config: list[Config] = []  # the claim's and its classes'


class Allocation(_Object):
    devices: Results = field(default_factory=Results)
    node_selector: NodeSelector | None = None


class Consumer(_Object):
    resource: str = ""
    name: str = ""
    uid: str = ""


class ClaimStatus(_Object):
    allocation: Allocation | None = None
    reserved_for: list[Consumer] = []


class ResourceClaim(_Object):
    metadata: Metadata
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class TemplateSpec(_Object):
    metadata: Metadata = field(default_factory=Metadata)
    spec: ClaimSpec = field(default_factory=ClaimSpec)


class ResourceClaimTemplate(_Object):
    metadata: Metadata
    spec: TemplateSpec = field(default_factory=TemplateSpec)


class ClassSpec(_Object):
    selectors: list[Selector] = []
    config: list[Config] = []
    extended_resource_name: str = ""


class DeviceClass(_Object):
    metadata: Metadata
    spec: ClassSpec = field(default_factory=ClassSpec)


class RequestPolicy(_Object):
    default: Quantity | None = None  # what a share consumes if it does not say; otherwise all


class Capacity(_Object):
    value: Quantity = 0
    request_policy: RequestPolicy | None = None


class DeviceTaint(_Object):
    key: str = ""
    value: str = ""
    effect: str = ""


class Device(_Object):
    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}  # each is like {"string": "gpu"}
    capacity: dict[str, Capacity] = {}
    allow_multiple_allocations: bool = False
    taints: list[DeviceTaint] = []


class Pool(_Object):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(_Object):
    driver: str = ""
    node_name: str = ""
    pool: Pool = field(default_factory=Pool)
    devices: list[Device] = []


class ResourceSlice(_Object):
    metadata: Metadata
    spec: SliceSpec = field(default_factory=SliceSpec)

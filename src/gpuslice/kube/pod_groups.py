"""Four systems each have a kind called PodGroup. A cluster may serve any of them, or none."""

from typing import Any, ClassVar

from msgspec import Struct, field

from gpuslice.kube.objects import Metadata


class PodGroupSpec(Struct, rename="camel", omit_defaults=True):
    """Untyped, since one group with a bad value must not make the whole list unreadable."""

    min_member: Any = None
    min_resources: Any = None
    schedule_timeout_seconds: Any = None
    scheduling_policy: Any = None
    sub_groups: Any = None


class PodGroup(Struct):
    SYSTEM: ClassVar[str]
    API_GROUP: ClassVar[str]
    metadata: Metadata
    spec: PodGroupSpec = field(default_factory=PodGroupSpec)


class KubernetesGroup(PodGroup):
    SYSTEM, API_GROUP = "Kubernetes", "scheduling.k8s.io"


class CoschedulingGroup(PodGroup):
    SYSTEM, API_GROUP = "coscheduling", "scheduling.x-k8s.io"


class VolcanoGroup(PodGroup):
    SYSTEM, API_GROUP = "Volcano", "scheduling.volcano.sh"


class KaiGroup(PodGroup):
    SYSTEM, API_GROUP = "KAI", "scheduling.run.ai"


KINDS = (KubernetesGroup, CoschedulingGroup, VolcanoGroup, KaiGroup)

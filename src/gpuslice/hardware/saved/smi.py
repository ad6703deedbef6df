"""Cards from saved `nvidia-smi` output. Memory shown in use counts as unmanaged."""

import re
import uuid
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree
from msgspec.structs import replace

from gpuslice.core.model.cards import DEFAULT_TENANTS, Card
from gpuslice.core.model.errors import InputError
from gpuslice.files.csv_tables import CsvTable, find_header
from gpuslice.hardware.models import capability_of
from gpuslice.hardware.saved.smi_faults import Lost, fault_in, is_error
from gpuslice.hardware.saved.smi_mig import instances_from_xml

_XML_FIELDS = {
    "name": "product_name",
    "uuid": "uuid",
    "memory.total": "fb_memory_usage/total",
    "memory.reserved": "fb_memory_usage/reserved",
    "memory.used": "fb_memory_usage/used",
    "memory.free": "fb_memory_usage/free",
    "compute_mode": "compute_mode",
    "mig.mode.current": "mig_mode/current_mig",
    "processes": "processes",
    "remapped_rows.pending": "remapped_rows/remapped_row_pending",
    "remapped_rows.failure": "remapped_rows/remapped_row_failure",
    "retired_pages.pending": "retired_pages/pending_retirement",
    "reset_status.reset_required": "gpu_reset_status/reset_required",
    "reset_status.drain_and_reset_recommended": "gpu_reset_status/drain_and_reset_recommended",
    "gpu_recovery_action": "gpu_recovery_action",
}
_CSV_HEADERS = (["memory.total"], ["memory.total [mib]"])
_CSV_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
_TENANTS_BY_MODE = {"prohibited": 0, "exclusive_process": 1}
_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # a Jetson's is bare
_ROW = re.compile(r'"?(\d+"?[,;] ?"?)?(NVIDIA|Tesla|Quadro|GeForce|GPU-)[^:{]*[,;].*')
_OTHER_HEADER = re.compile(r'"?(index|name|uuid|timestamp|memory\.\w+ \[MiB\])"?[,;][^:]*')
_NO_VALUE = ("", "n/a", "not supported", "insufficient permissions")
_FAILURES = (
    "No devices were found",
    "NVIDIA-SMI has failed",
    "Failed to initialize NVML",
    "Unable to determine the device handle",
    "Unable to detect the device handle",
)


def made_up_uuid(node: str, index: int) -> str:
    """A UUID for a card that a file describes without one. It is the same every time."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}.gpuslice.io')}"


def is_xml(text: str) -> bool:
    return text.lstrip().startswith("<") or bool(re.search(r"[\r\n]<nvidia_smi_log>", text))


def is_csv(text: str) -> bool:
    return find_header(text, *_CSV_HEADERS) is not None


def reported_failure(text: str) -> str | None:
    """nvidia-smi's own message, when that is what was saved in place of a report."""
    lines = (line.strip() for line in text[:1000].splitlines())
    return next((line for line in lines if line.startswith(_FAILURES)), None)


def wrong_output(text: str) -> str | None:
    """Advice on the command to use, if the text is some other output of nvidia-smi."""
    query = "`nvidia-smi --query-gpu=name,memory.total,memory.reserved,memory.used --format=csv`"
    for line in text[:4000].splitlines()[:12]:
        if line.startswith(("| NVIDIA-SMI", "==============NVSMI LOG", "GPU 0: ")):
            return "this output of nvidia-smi is meant for people; save `nvidia-smi -q -x`"
        if _ROW.fullmatch(line):
            return f"this CSV has no header, so its columns are unknown; save {query}"
        if _OTHER_HEADER.fullmatch(line):
            return f"this CSV has no column memory.total; save {query}"
    return None


def cards_from_xml(text: str, node: str, lost: Sequence[Lost]) -> tuple[Card, ...]:
    start = max(0, text.find("<nvidia_smi_log>"))
    # What is above the report (a prompt, the DTD) is blanked, so that line numbers stay true.
    report = "\n" * text.count("\n", 0, start) + text[start:]
    try:
        root = ElementTree.fromstring(report)
    except (ParseError, DefusedXmlException) as error:
        raise InputError(f"not valid XML: {error}") from error
    if root.tag != "nvidia_smi_log":
        raise InputError(f"XML with the root <{root.tag}> is not output of nvidia-smi -q -x")
    gpus = root.findall("gpu")
    if not gpus:
        raise InputError("holds no cards: the report has no <gpu> element")
    indexes = _indexes([gpu.get("id", "") for gpu in gpus], lost)
    cards = (_xml_card(gpu, node, index) for gpu, index in zip(gpus, indexes, strict=True))
    return tuple(
        replace(card, instances=instances_from_xml(gpu, card)) if card.mig else card
        for card, gpu in zip(cards, gpus, strict=True)
    )


def cards_from_csv(text: str, node: str, lost: Sequence[Lost]) -> tuple[Card, ...]:
    table = CsvTable.find(text, *_CSV_HEADERS)
    if table is None:
        raise InputError("the header is not on a line of its own")
    names = (name.removesuffix(" [mib]") for name in table.columns)
    header = [_CSV_ALIASES.get(name, name) for name in names]
    table.refuse_repeated(header)
    rows = []
    for row in table.rows():
        rows.append(dict(zip(header, map(str.strip, row), strict=True)))
        index = rows[-1].get("index", "0")
        if not (re.fullmatch(r"[0-9]{1,4}", index) or is_error(index)):
            raise InputError(f"line {table.line}: the index {index!r} is not a number")
    if not rows:
        raise InputError("holds no cards: there is a header and no rows")
    indexes = _indexes([fields.get("pci.bus_id", "") for fields in rows], lost)
    return tuple(
        _card(row, node, int(_value(row, "index") or index), fault_in(row, row.values()))
        for row, index in zip(rows, indexes, strict=True)
    )


def _indexes(buses: Sequence[str], lost: Sequence[Lost]) -> list[int]:
    """The indexes of the cards at these PCI addresses, by which nvidia-smi orders them all."""
    known = [_address(bus) for bus in buses if ":" in bus]
    gone = sorted(_address(each.bus) for each in lost if each.bus and each.index is None)
    skipped = {each.index for each in lost if each.index is not None}
    if len(known) == len(buses):
        skipped |= {at + sum(other < bus for other in known) for at, bus in enumerate(gone)}
    return [at for at in range(len(buses) + len(skipped)) if at not in skipped][: len(buses)]


def _address(bus: str) -> str:
    return bus.upper().rjust(len("00000000:00:00.0"), "0")


def _xml_card(gpu: Element, node: str, index: int) -> Card:
    fields = {name: (gpu.findtext(path) or "").strip() for name, path in _XML_FIELDS.items()}
    fault = fault_in(fields, map(str.strip, gpu.itertext()))
    if fault is None and gpu.find(_XML_FIELDS["memory.total"]) is None:
        raise InputError(f"<gpu id={gpu.get('id')!r}> has no {_XML_FIELDS['memory.total']}")
    return _card(fields, node, index, fault)


def _card(fields: Mapping[str, str], node: str, index: int, fault: str | None) -> Card:
    total, reserved, used, free = (
        _mib(fields, f"memory.{part}", index) for part in ("total", "reserved", "used", "free")
    )
    if total is not None and free is not None:
        # A query may leave out a column. What is not free is taken, whoever has it.
        missing = max(0, total - free - (reserved or 0) - (used or 0))
        if used is None:
            used = missing
        elif reserved is None:
            reserved = missing
    real_uuid = _UUID.fullmatch(fields.get("uuid", ""))  # people blank them out before sharing
    model = " ".join((_value(fields, "name") or "unknown").split())
    return Card(
        index=index,
        uuid=real_uuid[0] if real_uuid else made_up_uuid(node, index),
        max_tenants=_TENANTS_BY_MODE.get(fields.get("compute_mode", "").lower(), DEFAULT_TENANTS),
        model=model,
        capability=capability_of(model),
        total_mib=total,
        reserved_mib=reserved or 0,
        unmanaged_mib=used or 0,
        mig=fields.get("mig.mode.current", "").lower() == "enabled",
        fault=fault,
    )


def _value(fields: Mapping[str, str], name: str) -> str | None:
    text = fields.get(name, "")
    return None if text.strip("[]").lower() in _NO_VALUE or is_error(text) else text


def _mib(fields: Mapping[str, str], name: str, index: int) -> int | None:
    text = _value(fields, name)
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})\s*(MiB)?", text)
    if not match:
        raise InputError(f"card {index}: {name} is {text!r}, which is not a whole number of MiB")
    return int(match[1])

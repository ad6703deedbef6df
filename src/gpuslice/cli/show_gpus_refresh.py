"""`show-gpus --refresh`: progress, and then what was and was not renewed."""

from collections import defaultdict

from gpuslice.catalog import download
from gpuslice.catalog.cache import FILE_NAME, cache_folder
from gpuslice.cli.output import say
from gpuslice.cli.progress import Progress
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import counted


def refresh_catalog(mirror: str | None, asked: list[str]) -> bool:
    """Downloads the clouds' catalogs, says how that went, and returns whether all went well."""
    if odd := [cloud for cloud in asked if not (cloud.isascii() and cloud.isalnum())]:
        raise InputError(f"--cloud: {odd[0][:40]!r} is not the name of a cloud, such as aws")
    cached = {path.parent.name for path in cache_folder().glob(f"*/{FILE_NAME}")}
    clouds = asked or sorted({*download.CLOUDS, *cached})
    with Progress(len(clouds), noun="download") as progress:
        done = download.refresh(mirror or download.SKYPILOT_URL, clouds, progress)

    # Clouds come and go, and a mirror may hold only some, so a missing file need not be a failure.
    missed = [cloud for cloud in done.absent if asked or cloud in cached or not done.renewed]
    failed = done.failed | dict.fromkeys(missed, "the server has no such file (404)")
    if done.renewed:
        say(f"refreshed the catalog of {counted(len(done.renewed), 'cloud')}")
    if others := [cloud for cloud in done.absent if cloud not in missed]:
        say(f"the server has no catalog of {', '.join(others)}")
    by_cause = defaultdict(list)
    for cloud, cause in failed.items():
        by_cause[cause].append(cloud)
    for cause, names in by_cause.items():
        then = "The old cache stays in use" if cached & set(names) else "Nothing was cached"
        say(f"could not refresh {', '.join(names)}: {cause.rstrip('.')}. {then}.")
    return not failed

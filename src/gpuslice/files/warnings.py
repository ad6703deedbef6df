"""Hardware and records are read every few seconds, and a fault in them is worth saying once."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)

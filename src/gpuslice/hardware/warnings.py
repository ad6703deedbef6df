"""Hardware is read every few seconds, and what is wrong with it is worth saying only once."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)

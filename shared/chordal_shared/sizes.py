"""Amounts of memory and of CPU, as people write them."""

import re

from chordal_shared.values import describe

_SIZE = re.compile(r"(?i)\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])i?b?|(b))?\s*", re.ASCII)
_UNITS = "bkmgt"
_MOST_CPUS, _LEAST_MEMORY, _MOST_MEMORY = 1_000_000, 2**20, 2**46
CPUS_WANTED = "a number from 0.001 to 1000000"
MEMORY_WANTED = "a size from 1M to 64T, such as 512M or 8G"


def parse_size(text: str, bare_unit: int = 1) -> int | None:
    """The bytes in `512M`, `1.5 GB` or `8Gi`, or None if it is no size. Each unit is 1,024 of the last."""
    if (match := _SIZE.fullmatch(text)) is None:
        return None
    unit = match[2] or match[3]
    return int(float(match[1]) * (1024 ** _UNITS.index(unit.lower()) if unit else bare_unit))


def millicpus_of(cpus: object) -> int:
    """Raises `ValueError`, with the end of a sentence, unless it is a number of CPUs."""
    if isinstance(cpus, bool) or not isinstance(cpus, int | float) or not 0.001 <= cpus <= _MOST_CPUS:
        raise ValueError(f"must be {CPUS_WANTED}, not {describe(cpus)}")
    return round(cpus * 1000)


def bytes_of(memory: object) -> int:
    """As `millicpus_of`, for a size. A bare number is in bytes, so a forgotten unit is refused."""
    size = parse_size(memory) if isinstance(memory, str) else memory
    if not isinstance(size, int) or not _LEAST_MEMORY <= size <= _MOST_MEMORY:
        raise ValueError(f"must be {MEMORY_WANTED}, not {describe(memory)}")
    return size

"""Amounts of memory, as people write them."""

import re

_SIZE = re.compile(r"(?i)\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])i?b?|(b))?\s*", re.ASCII)
_UNITS = "bkmgt"


def parse_size(text: str, bare_unit: int = 1) -> int | None:
    """The bytes in `512M`, `1.5 GB` or `8Gi`, or None if it is no size. Each unit is 1,024 of the last."""
    if (match := _SIZE.fullmatch(text)) is None:
        return None
    unit = match[2] or match[3]
    return int(float(match[1]) * (1024 ** _UNITS.index(unit.lower()) if unit else bare_unit))

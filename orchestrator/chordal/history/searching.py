"""What a search and a sort mean, in every list."""

import re
import unicodedata
from collections.abc import Callable, Collection

from chordal_shared.errors import Refused
from chordal_shared.values import describe

_MOST_WORDS = 20
_DIGITS = re.compile(r"[0-9]{1,20}")


def matcher(search: str) -> Callable[[str], bool] | None:
    """Returns a test of whether a text has every word of the search, in either case. None if it has none."""
    if not isinstance(search, str) or len(words := set(_folded(search).split())) > _MOST_WORDS:
        raise Refused(f"a search is up to {_MOST_WORDS} words, not {describe(search)}", code="CH-5045")

    def matches(text: str) -> bool:
        text = text.lower() if text.isascii() else _folded(text)
        for word in words:  # noqa: SIM110, as `all` takes twice as long over 100,000 runs.
            if word not in text:
                return False
        return True

    return matches if words else None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def read_sort(sort: str, known: Collection[str]) -> tuple[str, bool]:
    """Returns what to sort by, and whether a leading `-` asks for descending order."""
    if not isinstance(sort, str) or (name := sort.removeprefix("-")) not in known:
        choices = f"{', '.join(known)}, each with a leading '-' to reverse it"
        raise Refused(f"cannot sort by {describe(sort)}; there are: {choices}", code="CH-5045")
    return name, name != sort


def in_natural_order(text: str) -> str:
    """A sort key that ignores case, and puts `each[2]` before `each[10]`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), text.casefold())

"""Recognises text that is, or may be, a credential."""

import math
import re
from collections import Counter

_TAIL = r"[A-Za-z0-9_\-]"
# Ordinary names start with the second kind of prefix too, so there the tail must not read as words.
_CERTAIN = re.compile(
    rf"""(?<!{_TAIL})(?:
        (?:[sr]k_live_|[sr]k_test_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|AIza|ya29\.|sk-ant-)
        {_TAIL}{{16,}}+
      | (?:sk-|hf_|npm_|pypi-) (?={_TAIL}{{0,100}}?[A-Za-z0-9]{{16}}) {_TAIL}{{20,}}+
      | A[KS]IA[0-9A-Z]{{16,}}+
    ) | -----BEGIN[ A-Z0-9]{{0,30}}PRIVATE\ KEY.*+""",
    re.VERBOSE | re.DOTALL,
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,100}+:)(?!\$\{)[^\s/@]{1,200}+@")
_SECRET_NAME = re.compile(
    r"(?:passw(?:or)?d|passphrase|secret|token|credential|(?:api|access|private|secret).?key)$", re.I
)
_ONE_WORD = re.compile(r"[A-Za-z0-9+/=_\-]{32,}+")

SHORTEST = 8


def is_credential(text: str) -> bool:
    return _CERTAIN.search(text) is not None


def may_be_credential(name: str, text: str) -> bool:
    if _URL_PASSWORD.search(text):
        return True
    if " " in text or "${" in text or text.isdigit():
        return False
    return bool(_SECRET_NAME.search(name)) or _looks_random(text)


def _looks_random(text: str) -> bool:
    """Hexadecimal, as in digests and ids, never reaches this many bits a character."""
    if not _ONE_WORD.fullmatch(text) or text.islower() or text.isupper():
        return False
    shares = [count / len(text) for count in Counter(text).values()]
    return -sum(share * math.log2(share) for share in shares) > 4.4


def mask(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", _CERTAIN.sub("***", text))

"""Recognises resolved credentials, as they are and in the encodings that programs put them in."""

import base64
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

_REMEMBERED = 256
_SHORT = 8
"""Shorter text turns up inside other words by chance, so it counts only where it stands alone."""
_DISTINCTIVE = 12
"""A credential this long is recognised in the results of other attempts too."""
_FRAGMENT = 16
"""Libraries shorten long values in their messages, so this much of a token is masked on its own."""
_TOKEN = re.compile(r"[A-Za-z0-9+/=_.~-]{24,512}")
_PASSWORD_IN_URL = re.compile(r"(?:^|://)[^:/@\s]*:(?!//)([^@\s]+)(?:@|$)")
_PRIVATE_FIELD = re.compile(r"""(?i)(?:password|secret|token|key)["']?\s*[=:]\s*["']?([^\s"'&;,]{8,})""")


class Secret:
    """One credential, with every form in which it or a piece of it may be written."""

    def __init__(self, ref: str, value: str) -> None:
        self.ref = ref
        self.users = 0
        """How many running attempts have it."""
        self.distinctive = len(value) >= _DISTINCTIVE
        self._forms = _longest_first(_encodings(value) | _encodings(value.strip()))
        parts = _parts(value)
        pieces = {form for part in parts for form in _encodings(part)}
        self._forms_and_pieces = _longest_first({*self._forms, *pieces})
        # A piece such as the password in a URL may be a common word, which a result is free to hold.
        long_pieces = [form for part in parts if len(part) >= _DISTINCTIVE for form in _encodings(part)]
        self._telling = self._forms + long_pieces
        self._tokens = [text for text in (value.strip(), *parts) if _TOKEN.fullmatch(text)][:4]
        self.longest = len(self._forms_and_pieces[0])

    def is_in(self, text: str) -> bool:
        return any(
            form in text and (len(form) >= _SHORT or _alone(form).search(text)) for form in self._telling
        )

    def begun_in(self, text: str) -> int:
        """The length of the longest end of the text with which one of its forms begins."""
        longest = 0
        for form in self._forms_and_pieces:
            at = max(len(text) - len(form), -1)
            while 0 <= (at := text.find(form[0], at + 1)) < len(text) - longest:
                if form.startswith(text[at : at + 64]) and form.startswith(text[at:]):
                    longest = len(text) - at
        return longest

    def mask(self, text: str) -> str:
        for form in self._forms_and_pieces:
            if form in text:
                text = text.replace(form, "***") if len(form) >= _SHORT else _alone(form).sub("***", text)
        for token in self._tokens:
            text = _mask_fragments(token, text)
        return text


class Secrets:
    """The credentials that this process has resolved. A step may keep one and use it in a later attempt."""

    def __init__(self) -> None:
        self._recent: dict[str, Secret] = {}
        self.known: tuple[Secret, ...] = ()
        self._lock = threading.Lock()
        self._share: Callable[[list[str]], None] | None = None

    def add(self, ref: str, value: str) -> Secret:
        """The credential is remembered at least until `release`."""
        with self._lock:
            is_new = value not in self._recent
            self._recent[value] = secret = Secret(ref, value) if is_new else self._recent.pop(value)
            secret.ref = ref
            secret.users += 1
            if is_new:
                unused = [text for text, known in self._recent.items() if not known.users]
                for text in unused[:-_REMEMBERED]:
                    del self._recent[text]
                self.known = tuple(sorted(self._recent.values(), key=lambda known: -known.longest))
                if self._share:
                    self._share(list(self._recent))
            return secret

    def release(self, secret: Secret) -> None:
        with self._lock:
            secret.users -= 1

    def share_with(self, share: Callable[[list[str]], None]) -> None:
        """Has `share` given all the credentials, before each new one is used."""
        self._share = share

    @property
    def longest(self) -> int:
        return self.known[0].longest if self.known else 0

    def find(self, text: str, own: Iterable[Secret]) -> Secret | None:
        suspects = [*own, *(secret for secret in self.known if secret.distinctive)]
        return next((secret for secret in dict.fromkeys(suspects) if secret.is_in(text)), None)

    def mask(self, text: str) -> str:
        for secret in self.known:
            text = secret.mask(text)
        return text

    def mask_unfinished(self, text: str) -> str:
        """Masks text that may go on, and leaves off an end that could turn out to be a credential."""
        text = self.mask(text)
        return text[: len(text) - max((secret.begun_in(text) for secret in self.known), default=0)]

    def mask_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mask(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        if isinstance(value, str):
            return self.mask(value)
        return "***" if self.mask(str(value)) != str(value) else value

    def clean(self, text: str, limit: int) -> str:
        """Text that is safe to store: masked before it is cut, so that no half of a credential is left."""
        text = self.mask(text)
        if len(text) > limit:
            text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
        return text.encode(errors="backslashreplace").decode()


SECRETS = Secrets()


def _mask_fragments(token: str, text: str) -> str:
    half = _FRAGMENT // 2
    if not any(token[start : start + half] in text for start in range(0, len(token) - half + 1, half)):
        return text
    for start in range(len(token) - _FRAGMENT + 1):
        while token[start : start + _FRAGMENT] in text:
            end = start + _FRAGMENT
            while end < len(token) and token[start : end + 1] in text:
                end += 1
            text = text.replace(token[start:end], "***")
    return text


def _parts(value: str) -> set[str]:
    """The secret pieces of a compound credential: a URL's password, a key's lines, a file's fields."""
    passwords = _PASSWORD_IN_URL.findall(value)
    lines = [line.strip() for line in value.splitlines() if len(line) >= 32 and "-----" not in line]
    return {*passwords, *map(unquote, passwords), *_PRIVATE_FIELD.findall(value), *lines} - {value}


def _encodings(value: str) -> set[str]:
    raw = value.encode(errors="surrogateescape")
    quoted = {quote(raw), quote(raw, safe=""), quote_plus(raw), quote(raw, safe="!#$%&'()*+,/:;=?@[]~")}
    forms = {
        value,
        *quoted,
        *(re.sub("%..", lambda match: match[0].lower(), form) for form in quoted),
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        json.dumps(value)[1:-1].replace("/", "\\/"),
        repr(value)[1:-1],
        repr(value + '"')[1:-2],
        repr(raw)[2:-1],
        raw.hex(),
        *_base64_forms(raw),
    } - {""}
    # Results are searched as JSON text, which escapes once more whatever the step had escaped.
    return forms | {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}


def _base64_forms(raw: bytes) -> Iterator[str]:
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(raw).decode()
        # Inside longer data, as in basic authentication, it can start at any of three offsets.
        for offset in range(3):
            start, end = (offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6
            if end - start >= _SHORT:
                yield encode(bytes(offset) + raw).decode()[start:end]


def _alone(form: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])){re.escape(form)}(?![A-Za-z0-9])")


def _longest_first(forms: Iterable[str]) -> list[str]:
    return sorted(forms, key=lambda form: (-len(form), form))

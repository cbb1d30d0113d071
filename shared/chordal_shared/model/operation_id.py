"""Builds and parses operation ids. No other module knows their syntax.

An operation is one use of a node in a run. Its id is the prefix of its scope, and then a name:

    pay                  a top-level node, whose prefix is empty
    each[3]/pay          in the fourth iteration of the loop `each`
    each[=ann]/pay       for the item whose key is `ann`, if the loop gives its items keys
    child/pay            in the subworkflow that `child` runs
    each#2[3]/pay        as `each[3]/pay`, in the loop's second attempt
    pay:undo/refund      the compensator that undoes `pay`
    pay:call/charge      a call that `pay` made with `ctx.call`
    pay:call/poll+2      its second idempotent call of that name

Scopes nest, as in `each#2[3]/pay:call/poll+2`. A node's id holds none of the marks, and they are
percent-encoded in a call's name and an item's key, so an id has one reading. Ids are plain strings, since
each step builds and stores several.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote, unquote

import msgspec

ScopeKind = Literal["graph", "iteration", "undo", "call"]
Label = int | str
"""What stands between the brackets for an iteration: its index, or its `key_label`."""

_UNDO, _CALL = ":undo/", ":call/"
_ATTEMPT = re.compile(r"#(\d+)")
_REPEAT = re.compile(r"\+\d+")
_LABEL = re.compile(r"\[([^]]+)\]/")
_OPENS_SCOPE = re.compile(r"\[[^]]+\]/|:\w+/|/")
_KEYED = "="
_KEY_WITH_MARKS = re.compile(r"\[=([^]/#+]*[/#+][^]]*)\]/")
_MARKS = re.compile(r"[%/\[\]#+]")
# Spelt out, since idempotency keys must not depend on which version of Unicode a Python knows.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\xa0\u200b-\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff]")
_LONGEST_KEY = 200


class Prefix(msgspec.Struct, frozen=True, gc=False):
    """What a prefix says of its innermost scope."""

    kind: ScopeKind
    owner: str
    """The id of the loop, subworkflow or step that opened the scope."""
    attempt_id: str
    """That id with the owner's attempt, as `attempt_id` builds it."""
    iteration: Label = 0

    @property
    def attempt(self) -> int:
        return int(self.attempt_id[len(self.owner) + 1 :] or 1)


def parse_prefix(prefix: str) -> Prefix:
    """Reads a prefix that is not empty. Raises `ValueError` if an iteration's label is malformed."""
    if prefix.endswith((_UNDO, _CALL)):
        owner = prefix[: -len(_UNDO)]
        return Prefix("undo" if prefix.endswith(_UNDO) else "call", owner, owner)
    attempt, index = prefix[:-1], ""
    if attempt.endswith("]"):
        attempt, _, index = attempt[:-1].rpartition("[")
    owner = attempt
    if "#" in attempt and (mark := attempt.rfind("#")) > attempt.rfind("/"):
        owner = attempt[:mark]
    if not index:
        return Prefix("graph", owner, attempt)
    return Prefix("iteration", owner, attempt, index if index[0] == _KEYED else int(index))


def split_id(operation: str) -> tuple[str, str]:
    """The prefix and the name: `each[3]/pay` gives `each[3]/` and `pay`."""
    outer, slash, name = operation.rpartition("/")
    return outer + slash, name


def scopes_of(operation: str) -> list[Prefix]:
    """The scopes round an operation or a prefix, outermost first."""
    return [parse_prefix(operation[: at + 1]) for at, mark in enumerate(operation) if mark == "/"]


# Building. An operation's id is its scope's prefix followed by its node's id.


def attempt_id(operation: str, attempt: int) -> str:
    """Names one attempt of a loop or a subworkflow: `each`, then `each#2`."""
    return operation if attempt <= 1 else f"{operation}#{attempt}"


def iteration_prefix(attempt_id: str, label: Label) -> str:
    return f"{attempt_id}[{label}]/"


def key_label(key: str) -> str:
    """The label of the item with this key. Spellings that Unicode takes for one text have one label."""
    text = _MARKS.sub(lambda mark: f"%{ord(mark[0]):02X}", unicodedata.normalize("NFC", key))
    text = _UNSEEN.sub(lambda unseen: quote(unseen[0], errors="surrogatepass"), text)
    if len(text) > _LONGEST_KEY:
        # No key that is written out holds "%~".
        text = f"{text[: _LONGEST_KEY // 2]}%~{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return _KEYED + text


def spelling_hint(name: str) -> str:
    """Says how a name is written, if an item's key in it has been typed with its marks. Otherwise empty."""
    spelt = _KEY_WITH_MARKS.sub(lambda found: f"[{key_label(unquote(found[1]))}]/", name)
    return "" if spelt == name else f"; with the marks in its key encoded, that is {spelt!r}"


def index_or_key(label: Label) -> int | str:
    """What a label stands for. A very long key comes out shortened."""
    return label if isinstance(label, int) else unquote(label[1:])


def loop_member_suffix(node: str) -> str:
    """How the id of this node ends in every iteration of its loop."""
    return "]/" + node


def subworkflow_prefix(attempt_id: str) -> str:
    return attempt_id + "/"


def undo_prefix(operation: str) -> str:
    return operation + _UNDO


def call_prefix(caller: str) -> str:
    return caller + _CALL


def call_id(caller: str, name: str) -> str:
    return caller + _CALL + quote(name, safe="")


def repeated_call_id(call: str, position: int) -> str:
    """The id of a step's first, second or later call of one name."""
    return call if position == 1 else f"{call}+{position}"


# Ids that stay the same when work is tried again.


def stable_id(operation: str) -> str:
    """The id without the attempts of the loops and subworkflows round it."""
    return _ATTEMPT.sub("", operation) if "#" in operation else operation


def key_id(operation: str) -> str:
    """The id that an idempotency key is derived from. Calls of one name share it."""
    return stable_id(_REPEAT.sub("", operation) if "+" in operation else operation)


# Questions that need no plan.


def is_call(operation: str) -> bool:
    return _CALL in operation


def is_in_compensator(operation: str) -> bool:
    """Whether it is a compensator, or lies inside one."""
    return _UNDO in operation


def is_in_loop(operation: str) -> bool:
    """Whether it lies inside an iteration, at any depth."""
    return "]/" in operation


def is_loop_member(operation: str) -> bool:
    """Whether its innermost scope is an iteration."""
    return operation[: operation.rfind("/")].endswith("]")


def item_round(operation: str) -> str | None:
    """The loop's member that is the subworkflow in which it lies, if there is one."""
    owner = operation.rpartition("/")[0]
    return owner if is_loop_member(owner) and not owner.endswith("]") and "/" in owner else None


def is_in_iteration_of(operation: str, loop: str) -> bool:
    """Whether it lies inside an iteration of any attempt of this loop."""
    return operation.startswith((loop + "[", loop + "#"))


def step_of(operation: str) -> str:
    """The step that made a call. Any other operation is its own step."""
    return operation.partition(_CALL)[0]


def node_of(operation: str) -> str:
    """The id of an operation's node. A call counts as the node that made it."""
    return operation.partition(_CALL)[0].rpartition("/")[2]


def compensated_by(compensator: str) -> str:
    """The operation that a compensator undoes."""
    return compensator.rpartition(_UNDO)[0]


def iteration_of(operation: str) -> tuple[int | str, ...]:
    """The index or the key of each iteration round it, outermost first."""
    labels = _LABEL.findall(operation)
    return tuple(index_or_key(label) if label[0] == _KEYED else int(label) for label in labels)


def within_iteration(operation: str) -> str:
    """The part of an id that follows its innermost iteration."""
    return operation.rpartition("]/")[2]


def ancestry_of(operation: str) -> Iterator[str]:
    """Each loop, subworkflow or step that an operation lies in, outermost first, and then the operation."""
    yield from (operation[: found.start()] for found in _OPENS_SCOPE.finditer(operation))
    yield operation


def is_named_by(operation: str, name: str) -> bool:
    """Whether `name`, a node's id or an operation's, stands for this operation or for one that it lies in."""
    return any(name in (outer, outer.rpartition("/")[2]) for outer in ancestry_of(operation))


def attempt_order(operation: str) -> list[int]:
    """A sort key that puts operations with one `stable_id` into the order that they ran in."""
    parts = operation.split("/") if "#" in operation else ()
    return [int(found[1]) if (found := _ATTEMPT.search(part)) else 1 for part in parts]

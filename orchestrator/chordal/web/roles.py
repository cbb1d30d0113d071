"""Roles, and who has which."""

from collections.abc import Sequence
from enum import IntEnum

from chordal_shared.settings import BadSetting


class Role(IntEnum):
    """Each may do all that those before it may. `ANYONE` is for what needs no login."""

    ANYONE = 0
    VIEWER = 1
    APPROVER = 2
    OPERATOR = 3
    ADMIN = 4

    @property
    def word(self) -> str:
        return self.name.lower()


_BY_WORD = {role.word: role for role in Role if role is not Role.ANYONE}


class Roles:
    """Entries such as `ana:admin`. With none, everybody is an admin; with any, others are viewers."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._given: dict[str, Role] = {}
        for position, entry in enumerate(entries, 1):
            name, _, word = (part.strip() for part in entry.lower().rpartition(":"))
            if not name or word not in _BY_WORD:
                # What follows the name is left out, as it is a password if the two settings were mixed up.
                raise BadSetting(
                    f"CHORDAL_FLOWER_ROLES: entry {position}, for {entry.partition(':')[0]!r}, is not "
                    f"USER:ROLE. The roles are {', '.join(_BY_WORD)}."
                )
            if self._given.setdefault(name, _BY_WORD[word]) is not _BY_WORD[word]:
                raise BadSetting(f"CHORDAL_FLOWER_ROLES gives {name!r} two roles. Keep one.")

    def of(self, user: str) -> Role:
        return self._given.get(user.lower(), Role.VIEWER if self._given else Role.ADMIN)

"""Settings: flags override `CHORDAL_*` variables, which override a profile, and then `chordal.toml`.

A profile that a flag names is as good as flags, so that a stray variable cannot lead it to another fleet.

A field added to `Settings` gets its variable, its key in the file and its checks from its annotation.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_origin

import msgspec
from msgspec import Meta
from msgspec.structs import FieldInfo, asdict, fields, force_setattr

from chordal_shared.errors import ChordalError
from chordal_shared.sizes import CPUS_WANTED, MEMORY_WANTED, bytes_of, parse_size
from chordal_shared.suggestions import closest

FILE = "chordal.toml"
MASK = "***"
MEGABYTE = 1024 * 1024
_PREFIX = "CHORDAL_"
_PROFILES = "profiles"
_Given = tuple[str, Any, str]
"""A setting's name, its value, and where that came from."""
_PATHS = ("home", "store", "witness", "policy", "secrets_dir", "container_mounts")
_HOST_AND_DATABASE = re.compile(r"(?s)\w+://(.*@)?[^:/@?][^/@?]*(/[0-9]*/?)?(\?.*)?\Z")

Count = Annotated[int, Meta(ge=1, description="a whole number, 1 or more")]
Switch = Annotated[bool, Meta(description="true or false")]
Lease = Annotated[float, Meta(ge=0.1, le=86_400, description="seconds, from 0.1 to 86400")]
Delay = Annotated[
    Annotated[float, Meta(ge=0, le=86_400)] | None, Meta(description="seconds, from 0 to 86400")
]
Namespace = Annotated[
    str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z", description="1 to 64 letters, digits, '_', '.' or '-'")
]
RedisUrl = Annotated[
    Annotated[str, Meta(pattern=r"\A(redis|rediss|unix|sentinel)://\S")] | None,
    Meta(description="a URL that starts with redis://, rediss://, unix:// or sentinel://"),
]
HttpUrl = Annotated[
    Annotated[str, Meta(pattern=r"\Ahttps?://\S")] | None,
    Meta(description="a URL that starts with http:// or https://"),
]
LocalWorkersId = Annotated[
    Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")] | None, Meta(description="nothing; local mode sets it")
]
Durability = Annotated[
    Literal["strict", "relaxed", "stated", "managed"], Meta(description="strict, relaxed, stated or managed")
]
StartMethod = Annotated[Literal["fork", "spawn"] | None, Meta(description="fork or spawn")]
AsyncSlots = Annotated[int, Meta(ge=1, le=10_000, description="a whole number, from 1 to 10000")]
LogFormat = Annotated[Literal["text", "json"], Meta(description="text or json")]


class BadSetting(ChordalError):
    """A setting has a value that cannot be used, or is not a setting at all."""

    code = "CH-1010"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that an operator can set. `docs/reference/settings.md` describes each field.

    `home`, `witness` and a `store` that is a path are made absolute, so they survive a change of directory.
    """

    profile: str | None = None
    url: RedisUrl = None
    redis_password: str | None = None
    sentinel_password: str | None = None
    home: str = ".chordal"
    store: str | None = None
    namespace: Namespace = "default"
    lease: Lease = 15.0
    durability: Durability = "strict"
    local: Switch = False
    crew: LocalWorkersId = None
    witness: str = ""
    start_method: StartMethod = None
    async_slots: AsyncSlots = 100
    max_tasks_per_child: Annotated[Count | None, Meta(description="a whole number, 1 or more")] = None
    max_memory_per_child: str | Annotated[int, Meta(ge=0)] | None = None
    cpus: Annotated[Annotated[float, Meta(ge=0.001, le=1e6)] | None, Meta(description=CPUS_WANTED)] = None
    memory: str | None = None
    file_cache: str = "10G"
    sweep: Switch = True
    seal_after: Delay = None
    allow: tuple[str, ...] = ()
    policy: str | None = None
    secrets_dir: str = "/run/secrets"
    container_engine: str | None = None
    container_mounts: tuple[str, ...] = ()
    trusted_keys: tuple[str, ...] = ()
    require_signatures: Switch = False
    max_document_bytes: Count = 64 * MEGABYTE
    max_nodes: Count = 200_000
    max_depth: Count = 64
    max_operations: Count = 2_000_000
    max_value_bytes: Count = 16 * MEGABYTE
    max_losses: Count = 3
    log_format: LogFormat = "text"
    webhook: HttpUrl = None
    otlp_endpoint: HttpUrl = None
    flower_auth: str | None = None
    flower_roles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        home = _absolute(self.home)
        store, witness = self.store, self.witness
        if self.url is None or self.local:
            store = store or os.path.join(home, "store")
            witness = witness or os.path.join(home, "witness")
        witness = witness or os.path.join(tempfile.gettempdir(), f"chordal-{os.getuid()}")
        force_setattr(self, "url", _with_password(self.url, self.redis_password))
        force_setattr(self, "home", home)
        force_setattr(self, "policy", self.policy and _absolute(self.policy))
        force_setattr(self, "secrets_dir", _absolute(self.secrets_dir))
        force_setattr(self, "witness", _absolute(witness))
        force_setattr(self, "store", store if not store or "://" in str(store) else _absolute(store))
        if self.url and not _is_text(str(self.store)):
            raise BadSetting(
                f"the path of the store, {self.store!r}, is not UTF-8 text. "
                "Set CHORDAL_STORE, or in local mode CHORDAL_HOME, to another folder."
            )

    def to_environment(self) -> dict[str, str]:
        """The `CHORDAL_*` variables that give a child process these settings. They include secrets."""
        return {_variable(name): _as_text(value) for name, value in asdict(self).items()}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"Settings({', '.join(shown)})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(name, _masked(name, value)) for name, value in asdict(self).items()]


class Setting(NamedTuple):
    """A value that is safe to print, and where it came from: `flag`, a variable, a file or `default`."""

    name: str
    value: Any
    origin: str


def load_settings(**flags: Any) -> Settings:
    """Read the settings. A flag that is None counts as not given, as does an empty variable."""
    return _load(flags)[0]


def describe_settings(**flags: Any) -> list[Setting]:
    """Every setting with its origin, and with secrets masked."""
    settings, origins = _load(flags)
    return [Setting(name, value, origins.get(name, "default")) for name, value in settings.__rich_repr__()]


def mask_url(url: str) -> str:
    """The URL without its password or query values, fit for a message."""
    url = re.sub(r"(?s)^(\w[\w+.-]*://)?+(?:([^:/@?]*:)|(?!/)).*@", rf"\1\2{MASK}@", url)
    return re.sub(r"([?&][^=&]*=)[^&]*", rf"\1{MASK}", url)


def _load(flags: dict[str, Any]) -> tuple[Settings, dict[str, str]]:
    known = {field.name: field for field in fields(Settings)}
    chosen = {}
    for name, value, origin in _given(flags):
        if name not in known:
            hint = f" Did you mean {close!r}?" if (close := closest(name.lower(), known)) else ""
            raise BadSetting(f"{origin}: there is no setting called {name!r}.{hint}")
        if value is not None:
            chosen[name] = value, origin
    values = {name: _convert(known[name], value, origin) for name, (value, origin) in chosen.items()}
    return Settings(**values), {name: origin for name, (_, origin) in chosen.items()}


def _given(flags: dict[str, Any]) -> list[_Given]:
    """All that was set, weakest first."""
    project = _read_file(FILE)
    # A [policy] table makes this file the policy's file.
    in_file = [
        (name, FILE if name == "policy" and isinstance(value, dict) else value, FILE)
        for name, value in project.items()
        if name != _PROFILES
    ]
    variables = list(_variables())
    flagged = [(name, os.fspath(v) if isinstance(v, os.PathLike) else v, "flag") for name, v in flags.items()]
    named = [given for given in (*in_file, *variables, *flagged) if given[0] == "profile" and given[1]]
    profile = _profile(*named[-1][1:], project) if named else []
    between = [*variables, *profile] if flags.get("profile") else [*profile, *variables]
    return [*in_file, *between, *flagged]


def _profile(name: Any, named_by: str, project: dict[str, Any]) -> list[_Given]:
    """The settings of a profile. Those in the user's own file are laid over the project's."""
    own = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "chordal", FILE)
    found: list[_Given] = []
    names: list[str] = []
    for path, content in ((FILE, project), (own, _read_file(own))):
        profiles = content.get(_PROFILES, {})
        is_tables = isinstance(profiles, dict) and all(isinstance(one, dict) for one in profiles.values())
        if not is_tables or (path == own and content.keys() - {_PROFILES}):
            raise BadSetting(f"{path}: each profile's settings go in a table, such as [{_PROFILES}.prod].")
        names += profiles
        for setting, value in profiles.get(str(name), {}).items():
            if setting == "profile":
                raise BadSetting(f"{path}: the profile {name!r} cannot name another.")
            found.append((setting, value, f"profile {name} in {path}"))
    if name not in names:
        known = f"There are: {', '.join(sorted(set(names)))}." if names else "There are none."
        raise BadSetting(f"{named_by}: there is no profile {name!r} in {FILE} or {own}. {known}")
    return found


def _variables() -> Iterator[_Given]:
    for variable in os.environ:
        if variable.upper().startswith(_PREFIX) and (value := os.environ[variable].strip()):
            name = variable[len(_PREFIX) :].lower()
            if name in Settings.__struct_fields__ and variable.isupper():
                yield name, value, variable
            elif meant := _meant_by(name):
                raise BadSetting(f"{variable} is not a setting. Did you mean {_variable(meant)}?")


def _meant_by(name: str) -> str | None:
    """The setting that a name nearly is. Any other may be Kubernetes', or a user's own script's."""
    if name in ("uri", "redis", "redis_url", "broker_url"):
        return "url"
    known, stem = Settings.__struct_fields__, re.sub(r"_(url|dir|path|file|seconds)$", "", name)
    shuffled = (each for each in known if sorted(each) == sorted(stem))
    # A name such as `flower_url` is spelt much like a setting, and is no slip for it.
    return next(shuffled, None) or (None if name.endswith("_url") else closest(name, known, cutoff=0.8))


def _read_file(path: str) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except UnicodeDecodeError as error:
        raise BadSetting(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise BadSetting(f"{path} cannot be read: {error}") from None


def _convert(field: FieldInfo, value: Any, origin: str) -> Any:
    if get_origin(field.type) is tuple and isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    items = value if isinstance(value, list | tuple) else [value]
    problem = next(filter(None, (_flaw_in(field, item) for item in items if isinstance(item, str))), None)
    if problem is None:
        try:
            return msgspec.convert(value, field.type, strict=False)
        except msgspec.ValidationError as error:
            wanted = [meta.description for meta in getattr(field.type, "__metadata__", ())]
            problem = f"Expected {wanted[0]}" if any(wanted) else str(error)
    raise BadSetting(f"{origin}: {field.name} cannot be {_masked(field.name, value)!r}. {problem}.")


def _flaw_in(field: FieldInfo, text: str) -> str | None:
    """What would make the text be taken for something that its writer did not mean."""
    name = field.name
    if not text.strip():
        return "Leave it out to get the default"
    if "\0" in text or (name not in _PATHS and not _is_text(text)):
        return "Expected UTF-8 text"
    if get_origin(field.type) is tuple and "," in text:
        return "Give each item by itself, with no comma in it"
    if name in _PATHS and re.match(r"\$[\w{]", text):
        return "Variables are not expanded in it"
    if name in _PATHS and re.match(r"[a-z][a-z0-9+]+:/", text) and not (name == "store" and "://" in text):
        return "Expected a path" + (", or a URL with '://'" if name == "store" else "")
    if name == "memory":
        try:
            bytes_of(text)
        except ValueError:
            return f"Expected {MEMORY_WANTED}"
    if name in ("max_memory_per_child", "file_cache") and parse_size(text) is None:
        return "Expected a size such as 500M or 2G"
    if name == "url" and re.match("rediss?://", text) and not _HOST_AND_DATABASE.match(text):
        return "Expected a host, and after it nothing but a database's number"
    return None


def _is_text(name: str) -> bool:
    """False for an argument, a variable or a path whose bytes were not UTF-8."""
    return not re.search("[\ud800-\udfff]", name)


def _masked(name: str, value: Any) -> Any:
    if value is None or value == "":
        return value
    if name in ("flower_auth", "redis_password", "sentinel_password"):
        return MASK
    if name == "webhook":  # Chat services put the secret in the path.
        host = re.match(r"\w+://[^/?]*", mask_url(str(value)))
        return f"{host[0]}/{MASK}" if host else MASK
    return mask_url(str(value)) if name in ("url", "store", "otlp_endpoint") else value


def _with_password(url: str | None, password: str | None) -> str | None:
    """Puts the password in the URL. It may hold any character, so a template could not."""
    if not url or not password:
        return url
    from urllib.parse import quote

    without_password = r"(^rediss?://|(?:^|;)sentinel://)(?:([^:@/;]*)@)?(?=[^@/;]*(?:[/;]|$))"
    return re.sub(without_password, rf"\1\2:{quote(password, safe='')}@", url)


def _variable(name: str) -> str:
    return _PREFIX + name.upper()


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return ",".join(value)
    return "" if value is None else str(value)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))

"""Builds a cache key from all that a step's result depends on."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from chordal_shared import identities
from chordal_shared.cache import files
from chordal_shared.cache.code import Code
from chordal_shared.cache.environment import environment_fingerprint
from chordal_shared.files.reference import by_content
from chordal_shared.model.attempt import Invocation
from chordal_shared.model.plan import Artifact, Graph, Node
from chordal_shared.steps.artifacts import ArtifactHandle
from chordal_shared.steps.registry import Registry

LISTING = "listing"
"""The type of a port that names a folder for the sake of its files' names, and not their content."""
_CACHE_FORMAT = 1
_PATHS_NAMED = 3


class CacheKey(msgspec.Struct, frozen=True):
    """A key in parts, so that a miss can say which has changed."""

    parts: dict[str, str]
    """The digest of each of code, packages, config, inputs, files, artifacts and environment."""
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return digest_of((_CACHE_FORMAT, self.parts))

    def changes_since(self, earlier: "CacheKey") -> str:
        changed = [part for part, digest in self.parts.items() if earlier.parts.get(part) != digest]
        if "files" in changed and "inputs" not in changed:
            paths = sorted(p for p in self.files | earlier.files if self.files.get(p) != earlier.files.get(p))
            more = f" and {len(paths) - _PATHS_NAMED:,} more" if len(paths) > _PATHS_NAMED else ""
            changed[changed.index("files")] = f"files ({', '.join(paths[:_PATHS_NAMED])}{more})"
        return " and ".join(changed) + " changed"


class CodeKey(NamedTuple):
    """The digests of a step's own code with the modules that it imports, and of its packages' versions."""

    code: str
    packages: str


def digest_of(value: Any) -> str:
    return identities.digest(msgspec.json.encode(value, order="sorted"))


class CodeChanged(Exception):
    """A file has been edited since it was imported, so its digest is not that of the code that would run."""


def code_key(registry: Registry, name: str) -> CodeKey:
    """What the cache knows a step's code by. Raises `CodeChanged`."""
    code, key = _read_code(registry, name)
    if path := code.changed_since(registry.loaded_at):
        raise CodeChanged(f"{path.name} has changed since this worker loaded its steps; restart it")
    return key


@lru_cache(maxsize=1024)
def _read_code(registry: Registry, name: str) -> tuple[Code, CodeKey]:
    step, code = registry.get(name), Code(registry.source_files(name))
    assert step is not None
    return code, CodeKey(digest_of((step.code_digest, code.modules)), digest_of(code.versions))


def key_of(invocation: Invocation, code: CodeKey) -> CacheKey:
    """Builds an attempt's key. It reads every file and input artifact that the attempt names."""
    return KeyMaker(invocation.node, invocation.graph, code).key_of(invocation.inputs)


class KeyMaker:
    """Builds the keys of one node. What the node itself names is read once, when this is made."""

    def __init__(self, node: Node, graph: Graph, code: CodeKey, *, quickly: bool = False) -> None:
        self._quickly = quickly
        self._listings = {port.name for port in node.inputs if LISTING in (port.type or "")}
        self._named = files.digests_of(texts_of(node, graph), quickly=quickly)
        ports = [[(port.name, port.type) for port in side] for side in (node.inputs, node.outputs)]
        resources = [(role, graph.resources[name]) for role, name in node.resources]
        artifacts = [(graph.artifacts[name], direction) for name, direction in node.artifacts]
        self._parts = {
            "code": digest_of((node.impl, code.code)),
            "packages": code.packages,
            "config": digest_of((node.id, node.config, ports, resources, node.security)),
            "inputs": "",
            "files": digest_of(self._named),
            "artifacts": digest_of([(one, way, way == "out" or content_of(one)) for one, way in artifacts]),
            "environment": environment_fingerprint(node.environment) if node.environment else digest_of(None),
        }

    def key_of(self, inputs: dict[str, Any]) -> CacheKey:
        listings, quickly = self._listings, self._quickly
        named = files.digests_of(
            [one for name, one in inputs.items() if name not in listings], quickly=quickly
        )
        if listings:
            listed = [inputs.get(name) for name in listings]
            named = files.digests_of(listed, names_only=True, quickly=quickly) | named
        # Not sorted: a step can see the order of a map's keys.
        parts = self._parts | {"inputs": identities.digest(msgspec.json.encode(by_content(inputs)))}
        if named:
            parts["files"] = digest_of(named | self._named)
        return CacheKey(parts, named | self._named)


def texts_of(node: Node, graph: Graph) -> list[str | None]:
    """What the document gives a step, other than inputs and artifacts, that may name a file."""
    uris = [graph.resources[name].uri for _, name in node.resources]
    is_command = node.impl in ("chordal.shell", "chordal.container")
    # A command's `name.PORT` is what its output will be called, and no file that it reads.
    config = [text for key, text in node.config.items() if not (is_command and key.startswith("name."))]
    return [*config, *_scripts(node), *uris]


def _scripts(node: Node) -> list[str]:
    """The files that a command names, since they are its code, and the modules that Python ones import."""
    command = node.config.get("command", "") if node.impl == "chordal.shell" else ""
    quoted = [text for _, text in re.findall(r"""(["'])(.+?)\1""", command)]
    words, folder = [*re.split(r"""[\s"',;=\[\]]+""", command), *quoted], node.config.get("cwd", "")
    for module in re.findall(r"""-m[\s"',]+([\w.]+)""", command):
        words += (module.replace(".", "/") + ending for ending in (".py", "/__main__.py"))
    paths = [path for word in words if os.path.isfile(path := os.path.join(folder, word))]
    if sources := [Path(path).absolute() for path in paths if path.endswith(".py")]:
        search = [*(source.parent for source in sources), Path(folder).absolute()]
        paths += (os.path.relpath(path) for path in Code(sources, search).files)
    return paths


def content_of(artifact: Artifact) -> str | None:
    return ArtifactHandle(id=artifact.id, uri=artifact.uri).current_digest() if artifact.uri else None

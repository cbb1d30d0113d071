"""`chordal.container`: a command in a Docker or Podman container, with no network unless it asks."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from msgspec import Meta

from chordal_shared.errors import StepError
from chordal_shared.model.plan import Node
from chordal_shared.settings import Settings
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.options import builtin_step
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends import processes
from chordal_workers.backends.command_line import Stage, stages_of
from chordal_workers.backends.command_options import CommandOptions
from chordal_workers.backends.commands import Command
from chordal_workers.backends.container_engine import find_engine

_FOLDER = Path("/chordal")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@-]*")
_NETWORK = re.compile(r"(?!host\Z)[A-Za-z0-9][A-Za-z0-9_.-]*")
_MOUNT = re.compile(r"([^:]+):(/[^:]*)(?::(ro|rw))?")
_BREAKS_A_MOUNT = re.compile(r'[,"\x00-\x1f]')
_ENGINE_VARIABLE = re.compile(
    r"PATH|HOME|TMPDIR|SSH_AUTH_SOCK|(DOCKER|CONTAINERS?|PODMAN|REGISTRY|XDG|DBUS)_.*"
)
_CONFINEMENT = (
    *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--pids-limit=4096"),
    *("--read-only", "--tmpfs=/tmp"),
)


class ContainerOptions(CommandOptions, kw_only=True):
    image: str | None = None
    network: str = "none"
    mount: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None
    memory: Annotated[str, Meta(pattern=r"\A[0-9]+[bkmg]?\Z")] | None = None
    cpus: Annotated[float, Meta(gt=0, le=10_000)] | None = None

    def check(self, node: Node) -> None:
        super().check(node)
        self.image_for(node)
        self.limits_for(node)

    def image_for(self, node: Node) -> str:
        declared = node.environment and node.environment.image
        if declared and self.image and declared != self.image:
            raise bad_input(f"config 'image' is {self.image!r}, but the node declares {declared!r}")
        image = self.image or declared
        if not image or not _IMAGE.fullmatch(image):
            raise bad_input(f"config 'image' must name an image, not {image!r:.200}")
        return image

    def limits_for(self, node: Node) -> list[str]:
        if not _NETWORK.fullmatch(self.network):
            raise bad_input(f"config 'network' must be none, bridge or a named network, not {self.network!r}")
        if self.network != "none" and node.effects is not None and set(node.effects) <= {"files"}:
            raise bad_input(f"config 'network' is {self.network!r}, but the node declares no network effect")
        limits = {"network": self.network, "memory": self.memory, "cpus": self.cpus, "workdir": self.cwd}
        return [f"--{flag}={value}" for flag, value in limits.items() if value is not None]


@builtin_step("chordal.container", ContainerOptions)
def container(ctx: AttemptContext, **inputs: Any) -> Any:
    options = ContainerOptions.read(ctx.config)
    image = options.image_for(ctx.plan_node)
    environment = processes.worker_environment()  # A registry's credential helper may read any variable.
    command = Command(ctx, options, seen_at=_FOLDER)
    credentials = command.credentials()
    flags = [
        *("--rm", "--interactive", "--init", *_CONFINEMENT),
        *options.limits_for(ctx.plan_node),
        *(_checked_mount(label, text, ctx.settings) for label, text in options.mount.items()),
        *(f"--env={key}={value}" for key, value in command.variables().items()),
        *map(_pass_by_name, credentials),
    ]
    pipelines, stdin = command.pipelines(), command.stdin(inputs)
    stages, engine = stages_of(pipelines), find_engine(ctx)
    flags += engine.flags(mounts=bool(options.mount or command.has_files), shared_mounts=bool(options.mount))
    if command.has_files and engine.selinux:  # Docker relabels only for --volume.
        flags.append(f"--volume={ctx.folder}:{_FOLDER}:{'Z' if len(stages) == 1 else 'z'}")
    elif command.has_files:
        flags.append(_mount(ctx.folder, str(_FOLDER), writable=True))
    image_id = _obtain(ctx, engine.program, image, environment)
    ctx.note(image=image, image_id=image_id)
    for stage in stages:
        name = f"chordal-{ctx.idempotency_key[:12]}-{os.urandom(6).hex()}"
        stage.argv = [engine.program, "run", f"--name={name}", *flags, image_id, *stage.argv]
        stage.remove = [engine.program, "rm", "--force", name]
    finished = processes.run(
        ctx,
        pipelines,
        environment | credentials,
        stdin=stdin,
        keep_stdout=command.wants_stdout,
        ok=options.ok,
    )
    return command.conclude(image, finished)


def _obtain(ctx: AttemptContext, engine: str, image: str, environment: dict[str, str]) -> str:
    """The image's id. Fetching it first tells "nothing ran" from a failure of the command."""
    inspect = [[Stage([engine, "image", "inspect", "--format={{.Id}}", image])]]
    found = processes.run(ctx, inspect, environment)
    if found.status != 0:
        pulled = processes.run(ctx, [[Stage([engine, "pull", "--quiet", image])]], environment)
        found = processes.run(ctx, inspect, environment) if pulled.status == 0 else pulled
    if found.status != 0:
        raise nothing_done(f"the image {image!r} could not be fetched: {found.last_errors}", "unavailable")
    return found.stdout.decode().strip()


def _checked_mount(label: str, text: str, settings: Settings) -> str:
    match = _MOUNT.fullmatch(text)
    if match is None or ".." in PurePosixPath(match[2]).parts or not match[2].strip("/"):
        raise bad_input(f"config 'mount.{label}' must be SOURCE:/TARGET or SOURCE:/TARGET:rw, not {text!r}")
    source = Path(match[1]).resolve()
    local = ["."] if settings.local or settings.url is None else []
    roots = [Path(root).resolve() for root in settings.container_mounts or local]
    if not any(source.is_relative_to(root) for root in roots):
        raise _denied(f"mount {label!r}: {source} is not within CHORDAL_CONTAINER_MOUNTS")
    for private in (Path(path).resolve() for path in (settings.home, settings.secrets_dir)):
        if source.is_relative_to(private) or (private.exists() and private.is_relative_to(source)):
            raise _denied(f"mount {label!r}: {source} would expose {private}")
    if not (source.is_file() or source.is_dir()):
        raise bad_input(f"mount {label!r}: {source} is not a file or a folder")
    return _mount(source, match[2], writable=match[3] == "rw")


def _mount(source: Path, target: str, *, writable: bool) -> str:
    if _BREAKS_A_MOUNT.search(f"{source}{target}"):
        raise bad_input(f"{str(source)!r} cannot be mounted at {target!r}: a comma or a quote is in the way")
    return f"--mount=type=bind,source={source},target={target}" + ("" if writable else ",readonly")


def _pass_by_name(variable: str) -> str:
    """The engine reads the value from its own environment, so it is in no argument list."""
    if _ENGINE_VARIABLE.fullmatch(variable) or variable.startswith(("LD_", "DYLD_")):
        raise bad_input(f"config 'credential.{variable}': that variable would change the engine itself")
    return f"--env={variable}"


def _denied(message: str) -> StepError:
    return StepError(message, error_class="unauthorized", code="HX-4202")

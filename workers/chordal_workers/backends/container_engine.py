"""The Docker or Podman command line: which it is, how it is set up, and the flags that follow from that."""

import os
import shutil
from dataclasses import dataclass

import msgspec

from chordal_shared.errors import StepError
from chordal_workers.adapters.errors import nothing_done
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends import processes
from chordal_workers.backends.command_line import Stage


@dataclass(frozen=True, slots=True)
class ContainerEngine:
    program: str
    podman: bool
    rootless: bool
    selinux: bool
    remaps_users: bool
    """Docker's `userns-remap`, under which no user in a container is a user of the host."""

    def flags(self, *, mounts: bool, shared_mounts: bool) -> list[str]:
        """Flags of `run` that make the container act as the worker's user, and let it use its mounts.

        `shared_mounts` are the user's own files, as against the attempt's folder.
        """
        # Under rootless Docker, the container's root is the host's user, and any other id is a stranger.
        flags = ["--user=0:0" if self.rootless and not self.podman else f"--user={os.getuid()}:{os.getgid()}"]
        if self.podman:
            flags.append("--http-proxy=false")  # Or it would hand the worker's proxies to the container.
            if self.rootless:
                flags.append("--userns=keep-id")
        elif self.remaps_users and mounts:
            flags.append("--userns=host")
        if self.selinux and shared_mounts:
            # Relabelling would change the user's files for good, and shut out services that read them.
            flags.append("--security-opt=label=disable")
        return flags


class _PodmanSecurity(msgspec.Struct, rename="camel"):
    rootless: bool = False
    selinux_enabled: bool = False


class _PodmanHost(msgspec.Struct):
    security: _PodmanSecurity = msgspec.field(default_factory=_PodmanSecurity)


class _Info(msgspec.Struct, rename="pascal"):
    """What `info` prints. Podman fills `host`, also when it is called `docker`."""

    host: _PodmanHost | None = msgspec.field(default=None, name="host")
    security_options: list[str] | None = None
    server_errors: list[str] | None = None


_known: dict[str, ContainerEngine] = {}


def find_engine(ctx: AttemptContext) -> ContainerEngine:
    """The worker's container engine. Each process asks it about itself once."""
    wanted = [ctx.settings.container_engine] if ctx.settings.container_engine else ["docker", "podman"]
    program = next(filter(None, map(shutil.which, wanted)), None)
    if program is None:
        message = f"this worker cannot run a container: {' or '.join(wanted)} is not on its PATH"
        raise StepError(message, error_class="unavailable", code="HX-4201")
    if program not in _known:
        _known[program] = _describe(ctx, program)
    return _known[program]


def _describe(ctx: AttemptContext, program: str) -> ContainerEngine:
    said = processes.run(
        ctx, [[Stage([program, "info", "--format={{json .}}"])]], processes.worker_environment()
    )
    try:
        info = msgspec.json.decode(said.stdout, type=_Info)
    except msgspec.DecodeError as error:
        info = _Info(server_errors=[said.last_errors or f"its reply to `info` cannot be read ({error})"])
    # Some versions of Docker exit with 0 when they cannot reach the daemon.
    if said.status != 0 or info.server_errors:
        why = "; ".join(info.server_errors or [said.last_errors])
        raise nothing_done(f"the container engine {program} does not answer: {why}", "unavailable")
    if info.host:
        security = info.host.security
        return ContainerEngine(program, True, security.rootless, security.selinux_enabled, False)
    options = {option.partition(",")[0].removeprefix("name=") for option in info.security_options or ()}
    return ContainerEngine(program, False, "rootless" in options, "selinux" in options, "userns" in options)

"""Takes the part of the Docker and Podman command line that Chordal uses, and confines nothing.

It refuses flags that the engine does not document, and a mount that the container could not use. Then it
runs the command on the host. The words in the file `setup` say what it plays:
podman, rootless, selinux, userns.
"""

import argparse
import json
import os
import sys
from pathlib import Path

STATE = Path(os.environ["DOCKER_CONFIG"])
SETUP = (STATE / "setup").read_text().split()


def info():
    if "down" in SETUP:
        return {"SecurityOptions": None, "ServerErrors": ["Cannot connect to the Docker daemon"]}
    if "podman" in SETUP:
        print("Emulate Docker CLI using podman.", file=sys.stderr)
        return {"host": {"security": {"rootless": "rootless" in SETUP, "selinuxEnabled": "selinux" in SETUP}}}
    return {"SecurityOptions": ["name=seccomp,profile=builtin", *(f"name={word}" for word in SETUP)]}


def acts_as_the_caller(options):
    if "userns" in SETUP and options.userns != "host":
        return False
    if "rootless" in SETUP and options.userns != "keep-id":
        return options.user == "0:0"
    return options.user == os.environ["CALLER"]


def check_mounts(options):
    labels_allow = "selinux" not in SETUP or "label=disable" in options.security_opt or not options.mount
    if (options.mount or options.volume) and not (acts_as_the_caller(options) and labels_allow):
        sys.exit("Permission denied")


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for switch in ("rm", "interactive", "init", "read-only"):
        parser.add_argument(f"--{switch}", action="store_true")
    for option in (
        "name",
        "cap-drop",
        "pids-limit",
        "tmpfs",
        "user",
        "network",
        "memory",
        "cpus",
        "workdir",
    ):
        parser.add_argument(f"--{option}")
    if "podman" in SETUP:
        parser.add_argument("--http-proxy", default="true")
    parser.add_argument("--userns", choices=["host", "keep-id"] if "podman" in SETUP else ["host"])
    for repeated in ("env", "mount", "volume", "security-opt"):
        parser.add_argument(f"--{repeated}", action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(words)
    (STATE / "run.json").write_text(json.dumps(vars(options)))
    check_mounts(options)
    environment = {"PATH": os.defpath}
    if "podman" in SETUP and options.http_proxy == "true":
        environment |= {name: value for name, value in os.environ.items() if name.upper().endswith("_PROXY")}
    for name, equals, value in (each.partition("=") for each in options.env):
        environment[name] = value if equals else os.environ[name]
    command = options.command
    for mount in options.mount:
        fields = dict(field.partition("=")[::2] for field in mount.split(","))
        command = [word.replace(fields["target"], fields["source"], 1) for word in command]
    for source, target, _ in (volume.split(":") for volume in options.volume):
        command = [word.replace(target, source, 1) for word in command]
    os.execvpe(command[0], command, environment)


def main(verb, *words):
    with (STATE / "calls").open("a") as calls:
        print(json.dumps([verb, *words]), file=calls)
    if verb == "run":
        run(words)
    elif verb == "info":
        print(json.dumps(info()))
    elif verb == "pull":
        (STATE / "pull.json").write_text(json.dumps(dict(os.environ)))
        if "missing" in words[-1]:
            sys.exit("Error response from daemon: manifest unknown")
        (STATE / "pulled").touch()
    elif verb == "image":
        if not (STATE / "pulled").exists():
            sys.exit(f"Error response from daemon: No such image: {words[-1]}")
        print("sha256:" + "ab" * 32)
    elif (STATE / "busy").exists():
        (STATE / "busy").unlink()
        sys.exit("Cannot connect to the Docker daemon")


if __name__ == "__main__":
    main(*sys.argv[1:])

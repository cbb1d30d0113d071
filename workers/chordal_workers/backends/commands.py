"""What the shell and container backends share: arguments, variables, artifacts and results."""

import re
import shlex
import shutil
import signal
from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec

from chordal_shared.errors import EffectUnknown, Failure, StepError
from chordal_shared.model.plan import Node
from chordal_shared.values import BadValue, decode, encode, parse_text
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import StepOptions
from chordal_workers.adapters.templates import fill, placeholders
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.failures import BAD_RESULT, Unusable
from chordal_workers.attempt.results import safe_message
from chordal_workers.backends.processes import CommandResult, worker_environment
from chordal_workers.backends.scripts import plain_values, whole_scripts

COMMAND_FAILED = "CH-4210"
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_STATUS = re.compile(r"0|[1-9][0-9]{0,2}")
_OWN_OUTPUTS = {"stdout", "exitCode"}


class CommandOptions(StepOptions, kw_only=True):
    command: str = ""
    env: dict[str, str] = {}  # noqa: RUF012
    credential: dict[str, str] = {}  # noqa: RUF012
    """Variable name to resource role."""
    stdin: str | None = None
    """The input to send. By default, all of them as one JSON object."""
    allow_options: bool = False
    exit: dict[str, str] = {}  # noqa: RUF012
    """Exit status to `ok`, an error class, or `declined` and an error class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*self.env, *self.credential):
            if not _VARIABLE.fullmatch(name):
                raise bad_input(f"{name!r} cannot name an environment variable")
        for status, meaning in self.exit.items():
            if not (_STATUS.fullmatch(status) and re.fullmatch(r"(declined )?\S+", meaning)):
                raise bad_input(f"config 'exit.{status}' = {meaning!r}: write exit.75 = 'transient', say")

    def check(self, node: Node) -> None:
        names = [*(port.name for port in node.inputs), *(f"artifact.{name}" for name, _ in node.artifacts)]
        words = self.words()
        scripts = _code_in(words, names)
        templates = [word for index, word in enumerate(words) if index not in scripts]
        for template in (*templates, *self.env.values()):
            fill(template, dict.fromkeys(names, ""))
        if self.stdin is not None and self.stdin not in names:
            raise bad_input(f"config 'stdin' names {self.stdin!r}, which is not an input")

    def words(self) -> list[str]:
        try:
            if re.match(r'\s*\[\s*"', self.command):
                return msgspec.json.decode(self.command, type=list[str])
            return shlex.split(self.command)
        except (ValueError, msgspec.DecodeError) as error:
            problem = f"config 'command' {self.command!r:.200} is not a list of words: {error}"
            raise bad_input(problem) from None


class Command:
    """One node's command, made ready to run. `seen_at` is where the command will find `folder`."""

    def __init__(self, ctx: AttemptContext, options: CommandOptions, folder: Path, seen_at: Path) -> None:
        self._ctx = ctx
        self._options = options
        self._files = _stage_artifacts(ctx, folder)
        paths = {
            f"artifact.{name}": str(seen_at / path.relative_to(folder)) for name, path in self._files.items()
        }
        self._values = {**ctx.json_inputs, **paths}

    @property
    def wants_stdout(self) -> bool:
        return bool(self._ctx.outputs.keys() - {"exitCode"})

    def arguments(self) -> list[str]:
        words = self._options.words()
        scripts = _code_in(words, self._values)
        for index, harmless in plain_values(words).items():
            if index not in scripts:
                self._refuse_code(words[index], harmless)
        return [
            word if index in scripts else self._argument(word, after_options="--" in words[:index])
            for index, word in enumerate(words)
        ]

    def variables(self) -> dict[str, str]:
        ctx = self._ctx
        declared = ctx.plan_node.environment.variables if ctx.plan_node.environment else ()
        environment = worker_environment() if declared else {}
        return {
            **{name: environment[name] for name in declared if name in environment},
            "STEP_RUN_ID": ctx.run_id,
            "STEP_NODE": ctx.node,
            "STEP_ATTEMPT": str(ctx.attempt),
            "STEP_FENCE": str(ctx.fence),
            "STEP_IDEMPOTENCY_KEY": ctx.idempotency_key,
            **{name: fill(template, self._values) for name, template in self._options.env.items()},
        }

    def credentials(self) -> dict[str, str]:
        found = {}
        for name, role in self._options.credential.items():
            resource = self._ctx.resources.get(role)
            if resource is None or resource.credential is None:
                raise bad_input(
                    f"config 'credential.{name}': no resource with the role {role!r} has a credential"
                )
            found[name] = resource.credential
        return found

    def stdin(self, inputs: dict[str, Any]) -> bytes:
        name = self._options.stdin
        if name is None:
            return encode(self._ctx.json_inputs)
        if name not in inputs:
            raise bad_input(f"config 'stdin' names {name!r}, which is not an input with a value")
        if isinstance(inputs[name], bytes):
            return bytes(inputs[name])
        value = self._ctx.json_inputs[name]
        return value.encode() if isinstance(value, str) else encode(value)

    def conclude(self, program: str, finished: CommandResult) -> dict[str, Any]:
        self._ctx.note(exit_status=finished.status)
        _check_status(program, finished, self._options.exit)
        try:
            outputs = _read_outputs(self._ctx, finished) if self.wants_stdout else {}
        except BadValue as error:
            raise Unusable(Failure(BAD_RESULT, safe_message(error.within("standard output")))) from None
        self._publish_artifacts()
        return {**outputs, "exitCode": finished.status}

    def _refuse_code(self, template: str, harmless: re.Pattern[str]) -> None:
        for name in placeholders(template):
            text = fill(f"{{{name}}}", self._values)
            if not (name.startswith("artifact.") or harmless.fullmatch(text)):
                raise bad_input(
                    f"the value {text!r:.200} for {template!r:.200} would become code; "
                    "pass it on standard input, or in a variable with config 'env.NAME'"
                )

    def _argument(self, template: str, *, after_options: bool) -> str:
        text = fill(template, self._values)
        guarded = not (after_options or self._options.allow_options or template.startswith("-"))
        if guarded and re.match(r"-(?![0-9][0-9.e+-]*\Z)", text):
            raise bad_input(
                f"the value {text!r:.200} for {template!r} would be read as an option; "
                "put '--' before it, or set config 'allowOptions' to true"
            )
        return text

    def _publish_artifacts(self) -> None:
        for name, path in self._files.items():
            artifact = self._ctx.artifact(name)
            # A link made in a container would be followed on the host.
            if artifact.direction != "in" and (path.exists() or path.is_symlink()):
                if path.is_symlink() or not path.is_file():
                    raise Unusable(Failure(BAD_RESULT, f"artifact {name!r} was not written as a plain file"))
                artifact.publish(path)


def _code_in(words: list[str], names: Container[str]) -> set[int]:
    """The positions of scripts. Neither they nor the program's name may take a value."""

    def names_a_value(word: str) -> bool:
        return any(name in names for name in placeholders(word.replace("${", "$")))

    if words and names_a_value(words[0]):
        raise bad_input(f"the program {words[0]!r} cannot come from an input")
    scripts = whole_scripts(words)
    for script in filter(names_a_value, (words[index] for index in sorted(scripts))):
        raise bad_input(
            f"a value in the script {script!r:.200} would become code; "
            "pass it as a further argument, or in a variable with config 'env.NAME'"
        )
    return scripts


def _stage_artifacts(ctx: AttemptContext, folder: Path) -> dict[str, Path]:
    """A file for each artifact that the config names: a checked copy to read, or a place to write."""
    named = " ".join(ctx.config.values())
    files = {}
    for index, (name, artifact) in enumerate(ctx.artifacts.items()):
        if f"{{artifact.{name}}}" in named:
            files[name] = folder / f"{index}{''.join(Path(artifact.uri or '').suffixes[-2:])[:40]}"
            if artifact.direction != "out":
                shutil.copyfile(ctx.fetch(artifact), files[name])
    return files


def _check_status(program: str, finished: CommandResult, meanings: dict[str, str]) -> None:
    status = finished.status
    meaning = meanings.get(str(status), "ok" if status == 0 else "internal")
    if meaning == "ok":
        return
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by a signal ({signal.strsignal(-status)})"
    message = f"{program!r} {how}: {finished.last_errors}".removesuffix(": ")
    if meaning.startswith("declined"):
        raise StepError(message, error_class=meaning.partition(" ")[2] or "internal", code=COMMAND_FAILED)
    raise EffectUnknown(message, error_class=meaning, code=COMMAND_FAILED)


def _read_outputs(ctx: AttemptContext, finished: CommandResult) -> dict[str, Any]:
    limit = ctx.settings.max_value_bytes
    if len(finished.stdout) > limit:
        message = f"standard output is longer than {limit} bytes; write it to an artifact"
        raise Unusable(Failure(BAD_RESULT, message))
    outputs: dict[str, Any] = {}
    if ctx.outputs.keys() - _OWN_OUTPUTS:
        outputs = decode(finished.stdout)
        if not isinstance(outputs, dict):
            raise BadValue("is not a JSON object keyed by output port", outputs)
    if "stdout" in ctx.outputs:
        outputs["stdout"] = _as_port(finished.stdout, ctx.outputs["stdout"])
    return outputs


def _as_port(data: bytes, port_type: str | None) -> Any:
    try:
        return data if port_type == "binary" else parse_text(data.decode(), port_type, place="")
    except UnicodeDecodeError:
        raise BadValue("is not UTF-8; give the port the type binary", data) from None

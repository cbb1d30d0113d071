"""What the shell and container backends share: arguments, variables, files and results."""

import os
import re
import shutil
import signal
from pathlib import Path
from typing import Any

from chordal_shared.errors import EffectUnknown, Failure, StepError
from chordal_shared.files.reference import FileRef, replace_refs
from chordal_shared.files.value import File, FileValue
from chordal_shared.values import RETURN, BadValue, decode, encode, parse_text
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.templates import fill, placeholders
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.failures import BAD_RESULT, Unusable
from chordal_workers.attempt.results import safe_message
from chordal_workers.backends.command_files import (
    Output,
    checked_name,
    files_in,
    look_up,
    root_of,
)
from chordal_workers.backends.command_line import Pipelines, Redirection, stages_of
from chordal_workers.backends.command_options import CommandOptions, code_in
from chordal_workers.backends.printed_output import PrintedOutput
from chordal_workers.backends.processes import COMMAND_FAILED, CommandResult, worker_environment
from chordal_workers.backends.scripts import plain_values

_WHOLE_OUTPUT = {"stdout", RETURN}


class Command:
    """One node's command, made ready to run.

    `seen_at` is where a confined command will find the attempt's folder, which is all that it can reach.
    """

    def __init__(self, ctx: AttemptContext, options: CommandOptions, seen_at: Path | None = None) -> None:
        self._ctx, self._options, self._seen_at = ctx, options, seen_at
        self._inputs: dict[str, Any] = ctx.files.restore(ctx.json_inputs)
        self._given = list(dict.fromkeys(files_in(self._inputs)))
        self._paths = self._stage_inputs()
        self._outputs = self._place_outputs()
        printed = options.on_standard_output(list(self._outputs))
        self._printed = (
            PrintedOutput(printed, self._outputs[printed], self._paths.values()) if printed else None
        )
        self._artifacts = _stage_artifacts(ctx)
        self._values = {
            **self._inputs,
            **{f"artifact.{name}": path for name, path in self._artifacts.items()},
            **{output.placeholder: path for output, path in self._outputs.items()},
        }

    @property
    def has_files(self) -> bool:
        return bool(self._ctx.artifacts or self._given or self._outputs)

    @property
    def wants_stdout(self) -> bool:
        return bool(self._ports_on_stdout())

    def pipelines(self) -> Pipelines:
        """The programs, with the values put in."""
        pipelines = self._options.pipelines()
        for stage in stages_of(pipelines):
            stage.argv = self._arguments(stage.argv)
            stage.redirections = list(map(self._redirection, stage.redirections))
        if self._printed:
            for pipeline in pipelines:
                pipeline[-1].redirections.insert(0, Redirection(1, "ab", str(self._printed.path)))
        return pipelines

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
            **{name: self._fill(template) for name, template in self._options.env.items()},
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

    def stdin(self, inputs: dict[str, Any]) -> bytes | str:
        """The bytes to send, or the path of a file."""
        name = self._options.stdin
        if name is None:
            # Given an empty list of files, most programs would read this in their place.
            roots = (root_of(each, self._inputs) for each in self._options.named())
            values = [self._inputs[root] for root in roots if root]
            if self._outputs or any(isinstance(one, list) or any(files_in(one)) for one in values):
                return b""
            return encode(replace_refs(self._ctx.json_inputs, self._path_in_json))
        if name not in inputs:
            raise bad_input(f"config 'stdin' names {name!r}, which is not an input with a value")
        if isinstance(inputs[name], bytes):
            return bytes(inputs[name])
        if isinstance(self._inputs[name], File):
            return str(self._paths[self._inputs[name]])
        value = replace_refs(self._ctx.json_inputs[name], self._path_in_json)
        return value.encode() if isinstance(value, str) else encode(value)

    def conclude(self, program: str, finished: CommandResult) -> Any:
        self._ctx.note(exit_status=finished.status)
        _check_status(
            program, finished, self._options.exit, is_alone=len(stages_of(self._options.pipelines())) == 1
        )
        try:
            outputs = _read_outputs(self._ctx, self._ports_on_stdout(), finished)
        except BadValue as error:
            raise Unusable(Failure(BAD_RESULT, safe_message(error.within("standard output")))) from None
        if self._printed:
            self._printed.check()
        for output, path in self._outputs.items():
            holder = outputs.setdefault(output.port, {}) if output.field else outputs
            holder[output.field or output.port] = output.collect(path, is_confined=bool(self._seen_at))
        self._publish_artifacts()
        return (
            outputs.get(RETURN) if RETURN in self._ctx.outputs else {**outputs, "exitCode": finished.status}
        )

    def _stage_inputs(self) -> dict[FileValue, Path]:
        if not self._given:
            return {}
        self._ctx.files.fetch_all(self._ctx.json_inputs)
        paths = {file: file.path for file in self._given}
        for number, (file, path) in enumerate(paths.items() if self._seen_at else ()):
            paths[file] = self._ctx.folder / "in" / str(number) / file.name
            paths[file].parent.mkdir(parents=True)
            if isinstance(file, File):
                shutil.copy(path, paths[file])
            else:
                shutil.copytree(path, paths[file])
        return paths

    def _place_outputs(self) -> dict[Output, Path]:
        """They lie side by side, as programs that write an index beside a file expect."""
        outputs, paths = self._options.outputs_for(self._ctx.plan_node), dict[Output, Path]()
        first = next((value for value in self._inputs.values() if isinstance(value, FileValue)), None)
        for output in outputs:
            if template := self._options.name.get(output.placeholder):
                name = fill(
                    template, {each: look_up(each, self._inputs, template) for each in placeholders(template)}
                )
            else:
                name = output.default_name(first, is_alone=len(outputs) == 1)
            path = self._ctx.folder / "out" / checked_name(name, output.placeholder)
            if path in paths.values():
                raise bad_input(f"two of the command's outputs would be called {name!r}")
            (path.parent if output.kind == "file" else path).mkdir(parents=True, exist_ok=True)
            paths[output] = path
        return paths

    def _ports_on_stdout(self) -> dict[str, str | None]:
        """A `return` with a default is that of a loop's body which returns nothing."""
        others = {"exitCode", *(output.port for output in self._outputs)}
        return {
            port.name: port.type
            for port in self._ctx.plan_node.outputs
            if port.name not in others and not (port.name == RETURN and port.default)
        }

    def _path_in_json(self, ref: FileRef) -> Any:
        return self._plain(self._ctx.files.restore(ref.to_json()))

    def _plain(self, value: Any, *, on_host: bool = False) -> Any:
        """A file as the path at which the command finds it."""
        path = self._paths[value] if isinstance(value, FileValue) else value
        if not isinstance(path, Path):
            return value
        return str(
            self._seen_at / path.relative_to(self._ctx.folder) if self._seen_at and not on_host else path
        )

    def _fill(self, template: str, *, on_host: bool = False) -> str:
        values = {name: look_up(name, self._values, template) for name in placeholders(template)}
        return fill(template, {name: self._plain(value, on_host=on_host) for name, value in values.items()})

    def _expand(self, template: str) -> list[str]:
        """A word that holds a list is repeated for each element."""
        values = {name: look_up(name, self._values, template) for name in placeholders(template)}
        lists = [name for name, value in values.items() if isinstance(value, list)]
        if (
            len({root_of(name, self._values) for name in lists}) > 1
            or len({len(values[n]) for n in lists}) > 1
        ):
            raise bad_input(f"{template!r} holds two lists; give each a word of its own")
        rows = zip(*(values[name] for name in lists), strict=True) if lists else [()]
        chosen = (values | dict(zip(lists, row, strict=True)) for row in rows)
        return [fill(template, {name: self._plain(value) for name, value in one.items()}) for one in chosen]

    def _arguments(self, words: list[str]) -> list[str]:
        files = {name for name, value in self._inputs.items() if any(files_in(value))}
        scripts = code_in(words, set(self._values), files)
        for index, harmless in plain_values(words).items():
            if index not in scripts:
                self._refuse_code(words[index], harmless)
        arguments = []
        for index, word in enumerate(words):
            if index in scripts:
                arguments.append(word)
            else:
                arguments += self._guarded(word, after_options="--" in words[:index])
        return arguments

    def _refuse_code(self, template: str, harmless: re.Pattern[str]) -> None:
        for name in placeholders(template):
            text = self._fill(f"{{{name}}}")
            if not (name.startswith("artifact.") or harmless.fullmatch(text)):
                raise bad_input(
                    f"the value {text!r:.200} for {template!r:.200} would become code; "
                    "pass it on standard input, or in a variable with config 'env.NAME'"
                )

    def _guarded(self, template: str, *, after_options: bool) -> list[str]:
        texts = self._expand(template)
        for text in () if after_options or self._options.allow_options or template.startswith("-") else texts:
            if re.match(r"-(?![0-9][0-9.e+-]*\Z)", text):
                raise bad_input(
                    f"the value {text!r:.200} for {template!r} would be read as an option; "
                    "put '--' before it, or set config 'allowOptions' to true"
                )
        return texts

    def _redirection(self, redirection: Redirection) -> Redirection:
        """The worker opens the target, so no value may choose it, and a container's must be its own."""
        if redirection.mode == "join":
            return redirection
        template, names = redirection.target, placeholders(redirection.target)
        first = look_up(names[0], self._values, template) if names else None
        is_own = isinstance(first, Path) or (isinstance(first, FileValue) and redirection.mode == "rb")
        target = self._fill(template, on_host=True)
        if self._seen_at and template != os.devnull and not (is_own and template == f"{{{names[0]}}}"):
            raise bad_input(
                f"a container's stream can be redirected only to one of its files, not {template!r}"
            )
        if names and not (
            is_own and template.startswith(f"{{{names[0]}}}") and ".." not in target.split("/")
        ):
            allowed = "a file" if redirection.mode == "rb" else "an output"
            raise bad_input(f"the redirection to {template!r} must begin with {allowed}, and stay within it")
        return redirection._replace(target=target)

    def _publish_artifacts(self) -> None:
        for name, path in self._artifacts.items():
            artifact = self._ctx.artifact(name)
            # A link made in a container would be followed on the host.
            if artifact.direction != "in" and (path.exists() or path.is_symlink()):
                if path.is_symlink() or not path.is_file():
                    raise Unusable(Failure(BAD_RESULT, f"artifact {name!r} was not written as a plain file"))
                artifact.publish(path)


def _stage_artifacts(ctx: AttemptContext) -> dict[str, Path]:
    """A file for each artifact that the config names: a checked copy to read, or a place to write."""
    named = " ".join(ctx.config.values())
    files = {}
    for index, (name, artifact) in enumerate(ctx.artifacts.items()):
        if f"{{artifact.{name}}}" in named:
            files[name] = ctx.folder / f"{index}{''.join(Path(artifact.uri or '').suffixes[-2:])[:40]}"
            if artifact.direction != "out":
                shutil.copyfile(ctx.fetch(artifact), files[name])
    return files


def _check_status(program: str, finished: CommandResult, meanings: dict[str, str], *, is_alone: bool) -> None:
    status = finished.status
    meaning = meanings.get(str(status), "ok" if status == 0 else "internal")
    if meaning == "ok":
        return
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by a signal ({signal.strsignal(-status)})"
    message = f"{program!r} {how}: {finished.last_errors}".removesuffix(": ")
    # One program's word that it did nothing does not cover the others.
    error = StepError if meaning.startswith("declined") and is_alone else EffectUnknown
    raise error(
        message, error_class=meaning.removeprefix("declined").strip() or "internal", code=COMMAND_FAILED
    )


def _read_outputs(
    ctx: AttemptContext, ports: dict[str, str | None], finished: CommandResult
) -> dict[str, Any]:
    limit = ctx.settings.max_value_bytes
    if len(finished.stdout) > limit:
        message = f"standard output is longer than {limit} bytes; write it to a file"
        raise Unusable(Failure(BAD_RESULT, message))
    outputs: dict[str, Any] = {}
    if ports.keys() - _WHOLE_OUTPUT:
        outputs = decode(finished.stdout)
        if not isinstance(outputs, dict):
            raise BadValue("is not a JSON object keyed by output port", outputs)
    return outputs | {name: _as_port(finished.stdout, ports[name]) for name in ports.keys() & _WHOLE_OUTPUT}


def _as_port(data: bytes, port_type: str | None) -> Any:
    try:
        return data if port_type == "binary" else parse_text(data.decode(), port_type, place="")
    except UnicodeDecodeError:
        raise BadValue("is not UTF-8; give the port the type binary", data) from None

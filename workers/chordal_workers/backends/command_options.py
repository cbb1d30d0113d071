"""The config that the shell and container backends share, and the checks that need no value."""

import re

from chordal_shared.model.plan import Node
from chordal_shared.values import names_files
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import StepOptions
from chordal_workers.adapters.templates import fill, placeholders
from chordal_workers.backends.command_files import (
    Output,
    outputs_of,
    root_of,
)
from chordal_workers.backends.command_line import Pipelines, parse, stages_of
from chordal_workers.backends.scripts import whole_scripts

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_STATUS = re.compile(r"0|[1-9][0-9]{0,2}")


class CommandOptions(StepOptions, kw_only=True):
    command: str = ""
    env: dict[str, str] = {}  # noqa: RUF012
    credential: dict[str, str] = {}  # noqa: RUF012
    """Variable name to resource role."""
    stdin: str | None = None
    """The input to send. By default, all of them as one JSON object."""
    name: dict[str, str] = {}  # noqa: RUF012
    """What each file or folder that the command makes is called, by its placeholder."""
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
        outputs = self.outputs_for(node)
        inputs = {port.name for port in node.inputs}
        names = {
            *inputs,
            *(f"artifact.{name}" for name, _ in node.artifacts),
            *(o.placeholder for o in outputs),
        }
        files = {port.name for port in node.inputs if names_files(port.type)}
        templates = list(self.env.values())
        for stage in stages_of(self.pipelines()):
            scripts = code_in(stage.argv, names, files)
            templates += (word for index, word in enumerate(stage.argv) if index not in scripts)
            templates += (redirection.target for redirection in stage.redirections)
        for known, texts in ((names, templates), (inputs, list(self.name.values()))):
            for template in texts:
                for name in placeholders(template):
                    if root_of(name, known) is None:
                        there = ", ".join(f"{{{each}}}" for each in sorted(known)) or "none"
                        advice = f"there are {there}, and a brace that is no placeholder is written twice"
                        raise bad_input(f"{template!r} needs an input named {name!r}; {advice}")
                fill(template, dict.fromkeys(placeholders(template), ""))
        if self.stdin is not None and self.stdin not in names:
            raise bad_input(f"config 'stdin' names {self.stdin!r}, which is not an input")
        for name in self.name.keys() - {output.placeholder for output in outputs}:
            raise bad_input(f"config 'name.{name}' is for no file or folder that the command makes")
        if output := self.on_standard_output(outputs):
            self._check_not_written_elsewhere(output)

    def _check_not_written_elsewhere(self, output: Output) -> None:
        """The file would be left empty, while what was meant for it lay in the worker's folder."""
        pipelines, name = self.pipelines(), re.escape(self.name.get(output.placeholder, "/"))
        is_redirected = all(
            any(one.descriptor == 1 and one.target[:1] != "{" for one in pipeline[-1].redirections)
            for pipeline in pipelines
        )
        if is_redirected or re.search(rf"""\s--?[oO][\w-]*[ =]['"]?{name}['"]?(\s|$)""", self.command):
            out = f"{{{output.placeholder}}}"
            raise bad_input(f"{out} would be empty; write {out} in place of the file that is written")

    @property
    def ok(self) -> list[int]:
        """The exit statuses that are no failure."""
        return [int(status) for status, meaning in {"0": "ok", **self.exit}.items() if meaning == "ok"]

    def pipelines(self) -> Pipelines:
        return parse(self.command)

    def outputs_for(self, node: Node) -> list[Output]:
        return outputs_of(node, self.named())

    def named(self) -> list[str]:
        """The placeholders of the command and of its variables."""
        return placeholders(" ".join((self.command, *self.env.values())))

    def on_standard_output(self, outputs: list[Output]) -> Output | None:
        """The one file that the command does not name."""
        unnamed = [output for output in outputs if output.placeholder not in self.named()]
        for output in unnamed:
            if output.kind != "file" or len(unnamed) > 1:
                raise bad_input(f"the command does not say where to write {{{output.placeholder}}}")
        return next(iter(unnamed), None)


def code_in(words: list[str], names: set[str], files: set[str]) -> set[int]:
    """The positions of scripts. Neither they nor the program's name may take a value."""

    def names_a_value(word: str) -> bool:
        return any(name in names or root_of(name, files) for name in placeholders(word.replace("${", "$")))

    if words and any(root_of(name, names) for name in placeholders(words[0])):
        raise bad_input(f"the program {words[0]!r} cannot come from an input")
    scripts = whole_scripts(words)
    for script in filter(names_a_value, (words[index] for index in sorted(scripts))):
        raise bad_input(
            f"a value in the script {script!r:.200} would become code; "
            "pass it as a further argument, or in a variable with config 'env.NAME'"
        )
    return scripts

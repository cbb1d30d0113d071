"""Refuses a mistake in a workflow's body, at the line of the user's code that has it."""

import functools
import os
import sysconfig
import traceback
from types import CodeType

from chordal.language.findings import DocumentFinding
from chordal_shared.errors import Refused

NO_VALUE_YET, BAD_WIRING, BAD_CONTROL = "CH-1150", "CH-1151", "CH-1152"
_NOT_THE_USERS = (
    *(
        f"{os.sep}{folder}{os.sep}"
        for folder in (f"chordal{os.sep}authoring", "chordal_shared", "site-packages")
    ),
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)


class BadWorkflow(Refused):
    """A workflow cannot be built. The message starts with the file and the line."""

    def __init__(self, file: str, line: int, problem: str, code: str) -> None:
        shown = os.path.relpath(file) if file.startswith(os.path.join(os.getcwd(), "")) else file
        super().__init__(f"{shown}:{line}: {problem}", code=code)
        self.file, self.line = file, line
        self.findings = (DocumentFinding(code, "error", shown, line, 1, problem),)


@functools.cache
def is_the_users(file: str) -> bool:
    """Whether code in this file is neither Python's own, nor Chordal's, nor a library's."""
    return file != "<string>" and not any(part in file for part in _NOT_THE_USERS)


def located(error: BaseException, problem: str, code: str, body: CodeType, line: int) -> BadWorkflow:
    """The problem, at the user's last line in the error's traceback, or else at `line` of the body."""
    file = body.co_filename
    for frame, number in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_filename
        if name == body.co_filename or is_the_users(name):
            file, line = name, number
    return BadWorkflow(file, line, problem, code)

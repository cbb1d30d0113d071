"""What Ctrl-C and SIGTERM do to a command."""

import signal

from chordal_shared.errors import ChordalError


class CommandInterrupted(ChordalError):
    """The user stopped the command. The message says what was left going."""

    code = "CH-1030"
    exit_status = 130


def stop_on_signals() -> None:
    """Makes SIGTERM act as Ctrl-C does, and Ctrl-C work in a command that a shell put in the background."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)

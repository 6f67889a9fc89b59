"""Exceptions that the CLI reports in one line, without a traceback."""

import signal
from typing import Self

#: By shell convention, a process that signal N terminates has the exit status 128 + N.
SIGNAL_EXIT_STATUS_OFFSET = 128


class IrvgError(Exception):
    """Base class of expected failures. The CLI prints `message` and exits with `exit_status`."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        # A DataLoader re-raises a worker's exception with the worker's traceback as its message.
        # The last line of that traceback holds the original message.
        super().__init__(message.rpartition(f'{__name__}.{type(self).__name__}: ')[2].strip())


class InputError(IrvgError, ValueError):
    """Invalid user input. The message is 'location: reason', or the reason alone.

    Args:
        reason: What is wrong with the input.
        location: The path, or 'path:line', of the input, if it is known.
    """

    exit_status = 2

    def __init__(self, reason: str, *, location: str | None = None) -> None:
        super().__init__(reason if location is None else f'{location}: {reason}')
        self.reason = str(self) if location is None else reason
        self.location = location

    def with_location(self, location: str) -> Self:
        """Return an error of the same type whose message is prefixed with `location`."""
        return type(self)(str(self), location=location)


class InvertedBoxError(InputError):
    """An xyxy box has x2 < x1 or y2 < y1, which usually means that it is in xywh format."""


class TrainingStoppedError(IrvgError):
    """Training saved a checkpoint and stopped on SIGTERM."""

    exit_status = SIGNAL_EXIT_STATUS_OFFSET + signal.SIGTERM


class TrainingInterruptedError(TrainingStoppedError):
    """Training saved a checkpoint and stopped on SIGINT (Ctrl-C)."""

    exit_status = SIGNAL_EXIT_STATUS_OFFSET + signal.SIGINT

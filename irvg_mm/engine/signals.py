"""Graceful shutdown on SIGTERM and SIGINT, for training processes and data loader workers."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from irvg_mm.errors import TrainingInterruptedError, TrainingStoppedError

# A launcher may forward a SIGINT that the terminal has already sent to its child process.
_DEBOUNCE_SECONDS = 1.0
_STDERR_DESCRIPTOR = 2


class SignalMonitor:
    """Records the first SIGTERM or SIGINT. A later SIGINT raises `KeyboardInterrupt`.

    Attributes:
        signal_number: The first signal received, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._signal_time = 0.0
        self._previous_handlers: dict[int, Callable | int | None] = {}

    def install_handlers(self) -> None:
        """Start recording signals. Outside the main thread, no handler can be installed."""
        self.signal_number = 0
        if threading.current_thread() is not threading.main_thread():
            return
        self._previous_handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_signal)
        # A shell script's background jobs inherit SIG_IGN, and must keep ignoring SIGINT.
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            self._previous_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_signal)

    def restore_handlers(self) -> None:
        """Restore the handlers that `install_handlers` replaced."""
        while self._previous_handlers:
            signal_number, handler = self._previous_handlers.popitem()
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        is_interrupt = signal_number == signal.SIGINT
        if not self.signal_number:
            self.signal_number, self._signal_time = signal_number, time.monotonic()
            if is_interrupt:
                message = b'\nirvg: saving and stopping after the current step or validation\n'
                with suppress(OSError):  # buffered streams are not reentrant
                    os.write(_STDERR_DESCRIPTOR, message)
        elif is_interrupt and time.monotonic() - self._signal_time > _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt


def make_stop_error(signal_number: int, step: int) -> TrainingStoppedError:
    """Return the exception that ends a run which saved `step` after `signal_number`."""
    if signal_number == signal.SIGINT:
        return TrainingInterruptedError(f'stopped on Ctrl-C, and saved step {step} to resume from')
    return TrainingStoppedError(f'stopped on SIGTERM, and saved step {step} to resume from')


def init_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make a data loader worker exit only on its parent's SIGTERM, then call `worker_init_fn`.

    Terminals, torchrun and Slurm signal every process of a job, and a worker's exit would crash
    the parent before it saves. SIGTERM cannot be ignored: the parent stops its workers with it.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)

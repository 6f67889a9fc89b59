"""The entry point of `irvg`: dispatches to a subcommand, and reports errors in one line."""

import argparse
import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import NoReturn, override

from irvg_mm import __version__
from irvg_mm.errors import SIGNAL_EXIT_STATUS_OFFSET, InputError, IrvgError, TrainingStoppedError

COMMANDS = {
    'demo': 'train a tiny model on generated scenes and write a report',
    'finetune': 'fine-tune a starter model on your own classes, and publish the result',
    'train': 'train a model from a config',
    'test': "evaluate a checkpoint on a config's test set",
    'predict': 'locate what an expression refers to in an image, or report "not present"',
    'score': 'compute the metrics of a predictions file',
    'compare': 'test whether predictions files differ significantly',
    'convert': 'convert a benchmark, a spreadsheet or another annotation format to records',
    'check': 'validate records files and their images',
    'split': 'split records by image into training, calibration and test files',
    'robust': 'add false alarms to records, by swapping or editing expressions',
    'browse': "visualize a config's samples after the data pipeline",
    'publish': 'convert a checkpoint to a distributable model file with a model card',
    'export': 'export a model as ONNX files, for ONNX Runtime and OpenVINO',
    'app': 'serve a web page for trying a model on uploaded images',
    'serve': 'serve predictions over HTTP',
    'benchmark': 'time training, testing and inference against an unoptimized baseline',
    'ablate': 'train each variant of the tiny model on generated scenes, and print the table',
}
# All other commands write files, and accept --overwrite.
_READ_ONLY_COMMANDS = ('check', 'app', 'serve', 'benchmark')
# These write no temporary file in this process, and unwinding `ablate` would wait for its workers.
_DEFAULT_SIGNAL_COMMANDS = ('check', 'serve', 'benchmark', 'ablate')
# Short commands, in which deallocating the modules of PyTorch is a sixth of the CPU time.
_FAST_EXIT_COMMANDS = ('predict',)


class _ArgumentParser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f'{message} (see {self.prog} --help)')


def main(argv: Sequence[str] | None = None) -> int:
    """Run `irvg` with the arguments `argv`, and return its exit status.

    If `argv` is None, this is the process's entry point: the arguments come from `sys.argv`, and
    the caller must exit with the returned status.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    status: int | None = None

    def exit_without_teardown() -> None:
        # gc.freeze() would save nearly as much time, but Triton's nanobind bindings then report
        # their uncollected types as leaks. After an uncaught exception, the exit is a normal one.
        if status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    if argv is None and arguments and arguments[0] in _FAST_EXIT_COMMANDS:
        # Exit handlers run in reverse order, so all those that the command registers run first.
        atexit.register(exit_without_teardown)
    status = _run_and_report_errors(arguments)
    return status


def build_command_parser(name: str) -> argparse.ArgumentParser:
    """Return the argument parser of the subcommand `name`."""
    command = import_module(f'irvg_mm.cli.{name}')
    parser = _ArgumentParser(prog=f'irvg {name}', description=command.__doc__)
    command.add_arguments(parser)
    if name not in _READ_ONLY_COMMANDS:
        parser.add_argument(
            '--overwrite',
            action='store_true',
            help='also replace files that this command did not write; inputs are never replaced',
        )
    return parser


def _build_root_parser() -> argparse.ArgumentParser:
    description = 'Robust visual grounding: the box, or "not present".'
    parser = _ArgumentParser(prog='irvg', description=description)
    parser.add_argument('--version', action='version', version=f'irvg {__version__}')
    subparsers = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def _run_command(arguments: list[str]) -> int:
    try:
        # The first argument alone selects the command, so no other command's module is imported.
        name = _build_root_parser().parse_args(arguments[:1]).command
        args = build_command_parser(name).parse_intermixed_args(arguments[1:])
    except SystemExit as exit_request:  # --help and --version
        return int(exit_request.code or 0)
    with nullcontext() if name in _DEFAULT_SIGNAL_COMMANDS else _unwind_on_termination():
        return import_module(f'irvg_mm.cli.{name}').run(args) or 0


@contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Raise SystemExit on SIGTERM and SIGHUP, so that temporary files are removed."""

    def raise_exit(signal_number: int, _: object) -> NoReturn:
        raise SystemExit(SIGNAL_EXIT_STATUS_OFFSET + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    # `nohup` ignores SIGHUP, and a program that calls `main` may have its own handlers.
    unhandled = [number for number in signals if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number in unhandled:
            if signal.getsignal(number) is raise_exit:
                signal.signal(number, signal.SIG_DFL)


def _run_and_report_errors(arguments: list[str]) -> int:
    try:
        status = _run_command(arguments)
        sys.stdout.flush()  # Detect a closed pipe here, not during interpreter shutdown.
    except TrainingStoppedError as error:
        print(f'irvg: {error}', file=sys.stderr)
        return error.exit_status
    except IrvgError as error:
        return _report_error(str(error), error.exit_status)
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNAL_EXIT_STATUS_OFFSET + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            return _report_error(str(error), IrvgError.exit_status)
        return _report_error(f'{error.filename}: {error.strerror}', InputError.exit_status)
    except KeyboardInterrupt:
        return SIGNAL_EXIT_STATUS_OFFSET + signal.SIGINT
    return status


def _report_error(message: str, status: int) -> int:
    # A file name or an expression can contain line breaks or terminal control codes.
    line = ' '.join(message.splitlines())
    line = ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    print(f'irvg: error: {line}', file=sys.stderr)
    return status

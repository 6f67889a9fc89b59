"""Times variants of a benchmark case, each in its own process, and counts their FLOPs.

The variants run in interleaved rounds, so that fluctuations in machine load affect them equally.
"""

import multiprocessing
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from irvg_mm.errors import IrvgError

# Called after each step, with the number of work units (such as images) that the step processed.
StepCallback = Callable[[float], None]

# A round ends with the first step after this time. On a GPU, it must drain the prefetch queue.
_MIN_ROUND_SECONDS = 3 if torch.cuda.is_available() else 0.5
_JOIN_TIMEOUT_SECONDS = 3
MAX_ERROR_LENGTH = 300
FLOPS_PER_MAC = 2  # A multiply-accumulate is two operations.


class Variant(NamedTuple):
    """One implementation or configuration to time.

    Attributes:
        run_loop: A picklable function that runs steps forever, and reports each to its callback.
        count_flops: Whether the computation runs in eager PyTorch, where it can be counted.
        amp: Whether it uses mixed precision, and so has another peak FLOP rate.
    """

    run_loop: Callable[[StepCallback], None]
    count_flops: bool = True
    amp: bool = False


class Timing(NamedTuple):
    """A variant's statistics over the timed rounds. Seconds and GFLOP are per work unit."""

    median_seconds: float
    min_seconds: float
    max_seconds: float
    gflop: float | None
    peak_bytes: int


class _RoundResult(NamedTuple):
    seconds: float
    gflop: float | None
    peak_bytes: int


class _PipeClosed(BaseException):
    """Unwinds a child's infinite loop after the parent has closed the pipe."""


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of matrix products, convolutions and attention in `total`.

    PyTorch's FlopCounterMode also hooks modules, which retains activations and inflates memory.
    """

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        # In inference mode, composite operators such as `linear` arrive undecomposed.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if operator in flop_registry:
            self.total += flop_registry[operator](*args, **kwargs, out_val=result)
        elif operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.total += sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
        elif func.name() == 'mkldnn::_linear_pointwise':
            self.total += FLOPS_PER_MAC * result.numel() * args[1].shape[1]
        return result


def time_variants(
    variants: Mapping[str, Variant], warmup_rounds: int, timed_rounds: int
) -> dict[str, Timing | str]:
    """Return the timing of each of the `variants` by name, or its error message if it failed."""
    results: dict[str, list[_RoundResult]] = {name: [] for name in variants}
    errors: dict[str, str] = {}
    with ExitStack() as stack:
        pipes = {
            name: stack.enter_context(_start_process(partial(_run_variant, variant)))
            for name, variant in variants.items()
        }
        for _ in range(1 + warmup_rounds + timed_rounds):  # The first round is the setup.
            for name in [name for name in variants if name not in errors]:
                with suppress(OSError):  # `_receive_result` reports a dead process.
                    pipes[name].send(None)
                try:
                    results[name].append(_receive_result(pipes[name]))
                except IrvgError as error:
                    errors[name] = str(error)
    return {
        name: errors.get(name) or _summarize_rounds(rounds, timed_rounds)
        for name, rounds in results.items()
    }


def run_in_subprocesses(jobs: Iterable[Callable[[], None]]) -> None:
    """Run setup `jobs` in parallel subprocesses, since children inherit the parent's peak RSS."""
    with ExitStack() as stack:
        for pipe in [stack.enter_context(_start_process(partial(_run_job, job))) for job in jobs]:
            _receive_result(pipe)


def _summarize_rounds(rounds: list[_RoundResult], timed_rounds: int) -> Timing:
    seconds = [result.seconds for result in rounds[-timed_rounds:]]
    gflop = next((result.gflop for result in rounds if result.gflop), None)
    return Timing(median(seconds), min(seconds), max(seconds), gflop, rounds[-1].peak_bytes)


@contextmanager
def _start_process(target: Callable[[Connection], None]) -> Iterator[Connection]:
    """Run `target` in a child process with one end of a pipe, and yield the other end."""
    context: multiprocessing.context.SpawnContext | multiprocessing.context.ForkServerContext
    if sys.platform == 'linux' and not torch.cuda.is_available():
        context = multiprocessing.get_context('forkserver')
        context.set_forkserver_preload(['irvg_mm.benchmark.cases', 'transformers.modeling_utils'])
    else:
        context = multiprocessing.get_context('spawn')
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_run_child, args=(target, child_pipe))
    # The child inherits SIG_IGN, so that only the parent handles Ctrl-C.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    child_pipe.close()
    try:
        yield parent_pipe
    finally:
        parent_pipe.close()
        process.join(_JOIN_TIMEOUT_SECONDS)
        process.kill()
        process.join()


def _receive_result(pipe: Connection) -> _RoundResult:
    """Return the child's next message. A string is an error, and is raised as IrvgError."""
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        raise IrvgError('the process died, possibly out of memory') from None
    if isinstance(message, str):
        raise IrvgError(message)
    return message


def _run_child(target: Callable[[Connection], None], pipe: Connection) -> None:
    multiprocessing.set_start_method(None, force=True)  # As in a top-level process.
    try:
        with redirect_stdout(sys.stderr):
            target(pipe)
    except (_PipeClosed, BrokenPipeError):
        return
    except Exception as error:
        if not isinstance(error, IrvgError | torch.OutOfMemoryError):
            traceback.print_exc()
        pipe.send(' '.join(str(error).split())[:MAX_ERROR_LENGTH] or type(error).__name__)


def _run_job(job: Callable[[], None], pipe: Connection) -> None:
    job()
    pipe.send(None)


def _run_variant(variant: Variant, pipe: Connection) -> None:
    variant.run_loop(_RoundTimer(pipe, variant.count_flops).record_step)


class _RoundTimer:
    """Divides a child's steps into rounds, and blocks between them. Round 2 counts the FLOPs."""

    def __init__(self, pipe: Connection, count_flops: bool) -> None:
        self._pipe = pipe
        self._needs_flop_count = count_flops
        self._counter: FlopCounter | None = None
        self._wait_for_next_round()

    def record_step(self, unit_count: float) -> None:
        self._unit_count += unit_count
        if time.perf_counter() - self._start_time < _MIN_ROUND_SECONDS:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds, gflop = (time.perf_counter() - self._start_time) / self._unit_count, None
        if self._counter is not None:
            self._counter.__exit__(None, None, None)
            gflop, self._counter = self._counter.total / self._unit_count / 1e9, None
        self._wait_for_next_round(_RoundResult(seconds, gflop, _get_peak_memory_bytes()))
        if self._needs_flop_count:
            self._counter, self._needs_flop_count = FlopCounter().__enter__(), False

    def _wait_for_next_round(self, result: _RoundResult | None = None) -> None:
        try:
            if result is not None:
                self._pipe.send(result)
            self._pipe.recv()
        except (EOFError, OSError):
            raise _PipeClosed from None
        self._unit_count, self._start_time = 0.0, time.perf_counter()


def _get_peak_memory_bytes() -> int:
    """Return the reserved GPU memory, or the peak RSS of this process or of its children."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    unit_bytes = 1 if sys.platform == 'darwin' else 1024
    return max(usage.ru_maxrss for usage in usages) * unit_bytes

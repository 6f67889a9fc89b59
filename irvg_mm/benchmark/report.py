"""Runs the benchmark cases, and reports speedups and utilization of the peak FLOP rate."""

import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from irvg_mm.benchmark.cases import BenchmarkCase, BenchmarkSuite, run_convolution
from irvg_mm.benchmark.timer import Timing, Variant, time_variants
from irvg_mm.benchmark.workload import create_workload
from irvg_mm.errors import IrvgError

_JsonObject = dict[str, Any]

_MEASUREMENT_HEADERS = ('ms', 'Range', 'Unit', 'Speedup', 'Of the limit', 'Peak GiB')
_COMPILE_WARMUP_ROUNDS = 6  # torch.compile recompiles for as long as new shapes arrive.
_PEAK_FLOPS_ROUNDS = 7
_GPU_BATCH_SIZE, _CPU_BATCH_SIZE = 16, 4


def run_benchmark(
    case_names: Sequence[str],
    *,
    round_count: int,
    on_case_start: Callable[[str], None],
    batch_size: int | None = None,
    records_path: str | None = None,
    image_root: str | None = None,
    onnx: bool = False,
    amp: bool = False,
    compile: bool | dict[str, str] = False,
) -> _JsonObject:
    """Run the benchmark cases, and return the report that `irvg benchmark --json` prints.

    Args:
        case_names: The cases to run, as `--only` names them.
        round_count: The number of timed rounds per variant.
        on_case_start: Called with each case's title before it is timed.
        batch_size: Images per training step; by default 16 on a GPU and 4 on a CPU.
        records_path: A records file to take images and texts from, instead of synthetic ones.
        image_root: The base directory of the image paths in `records_path`.
        onnx: Whether to also time exports in each installed runtime.
        amp: Whether to add a variant with mixed precision.
        compile: Whether, or with which options, that added variant uses `torch.compile`.

    Returns:
        The device, its peak FLOP rates, and `rows`. A row has a `case`, a `variant`, and either an
        `error` or measurements per work `unit`.
    """
    batch_size = batch_size or (_GPU_BATCH_SIZE if torch.cuda.is_available() else _CPU_BATCH_SIZE)
    warmup_rounds = _COMPILE_WARMUP_ROUNDS if compile else 1
    rows: list[_JsonObject] = []
    with tempfile.TemporaryDirectory(prefix='irvg-benchmark-') as directory:
        workload = create_workload(Path(directory), records_path, image_root)
        peak_gflops = _measure_peak_gflops(amp)
        suite = BenchmarkSuite(
            workload=workload, batch_size=batch_size, onnx=onnx, amp=amp, compile=compile
        )
        for case_name in case_names:
            try:
                for case in suite.iter_cases(case_name):
                    on_case_start(case.title)
                    timings = time_variants(case.variants, warmup_rounds, round_count)
                    rows += _build_rows(case, timings, peak_gflops)
            except IrvgError as error:
                rows.append({'case': case_name, 'variant': 'setup', 'error': str(error)})
    return {
        'device': _get_device_name(),
        'torch': torch.__version__,
        'peak_gflops': peak_gflops['fp32'],
        'amp_peak_gflops': peak_gflops.get('amp'),
        'round_count': round_count,
        'train_batch_size': batch_size,
        'rows': rows,
    }


def format_report(report: _JsonObject) -> str:
    """Format the `report` of `run_benchmark` as a summary and a Markdown table."""
    amp_peak_gflops = report['amp_peak_gflops']
    lines = [
        f'{report["device"]}, PyTorch {report["torch"]}. '
        f'Medians of {report["round_count"]} rounds; '
        f'{report["train_batch_size"]} images per training step.',
        f'Peak FLOP rate: {report["peak_gflops"]:,.0f} GFLOPS in fp32'
        + (f', {amp_peak_gflops:,.0f} with --amp.' if amp_peak_gflops else '.'),
    ]
    cells, previous_title = [], None
    for row in report['rows']:
        title = '' if row['case'] == previous_title else row['case']
        cells.append([title, row['variant'], *_format_measurements(row)])
        previous_title = row['case']
        if 'error' in row:
            lines.append(f'Failed: {row["case"]}, {row["variant"]}: {row["error"]}')
    headers = 'Case', 'Variant', *_MEASUREMENT_HEADERS
    return '\n'.join([*lines, '', tabulate(cells, headers, 'github', disable_numparse=True)])


def _format_measurements(row: _JsonObject) -> list[str]:
    if 'error' in row:
        return ['failed', *[''] * (len(_MEASUREMENT_HEADERS) - 1)]
    decimals = 0 if row['median_ms'] >= 100 else 1
    median, low, high = (f'{row[key]:,.{decimals}f}' for key in ('median_ms', 'min_ms', 'max_ms'))
    speedup = f'{row["speedup"]:.2f}' if row['speedup'] else ''
    utilization = f'{row["flop_utilization"]:.0%}' if row['flop_utilization'] else ''
    return [median, f'{low} to {high}', row['unit'], speedup, utilization, f'{row["peak_gib"]:.1f}']


def _measure_peak_gflops(amp: bool) -> dict[str, float]:
    """Return the fastest round's GFLOPS for 'fp32', and for 'amp' if it is requested."""
    variants = {
        precision: Variant(partial(run_convolution, precision == 'amp'), count_flops=False)
        for precision in (['fp32', 'amp'] if amp else ['fp32'])
    }
    peak_gflops = {}
    timings = time_variants(variants, warmup_rounds=1, timed_rounds=_PEAK_FLOPS_ROUNDS)
    for precision, timing in timings.items():
        if isinstance(timing, str):
            raise IrvgError(f'cannot measure the peak {precision} FLOP rate: {timing}')
        peak_gflops[precision] = 1 / timing.min_seconds  # The work unit is one GFLOP.
    return peak_gflops


def _build_rows(
    case: BenchmarkCase, timings: dict[str, Timing | str], peak_gflops: dict[str, float]
) -> Iterator[_JsonObject]:
    reference = next(iter(timings.values()))
    for name, timing in timings.items():
        row = {'case': case.title, 'variant': name, 'unit': case.unit}
        if isinstance(timing, str):
            yield row | {'error': timing}
            continue
        speedup = None
        if isinstance(reference, Timing) and timing is not reference:
            speedup = reference.median_seconds / timing.median_seconds
        precision = 'amp' if case.variants[name].amp else 'fp32'
        gflop_per_second = timing.gflop and timing.gflop / timing.median_seconds
        yield row | {
            'median_ms': 1000 * timing.median_seconds,
            'min_ms': 1000 * timing.min_seconds,
            'max_ms': 1000 * timing.max_seconds,
            'speedup': speedup,
            'gflop': timing.gflop,
            'flop_utilization': gflop_per_second and gflop_per_second / peak_gflops[precision],
            'peak_gib': timing.peak_bytes / 2**30,
        }


def _get_device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path('/proc/cpuinfo')
    match = re.search(r'model name\s*: (.+)', cpuinfo.read_text() if cpuinfo.exists() else '')
    return f'{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads'

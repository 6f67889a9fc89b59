"""Time training and inference against an unoptimized baseline, Grounding DINO-T and OWL-ViT."""

import argparse
import json
import signal
import sys

from irvg_mm.cli.common_options import add_speed_options
from irvg_mm.errors import SIGNAL_EXIT_STATUS_OFFSET, InputError, IrvgError

_CASE_NAMES = (
    *('answer', 'stream', 'dino', 'owl', 'test', 'train', 'train-grouped'),
    *('starter', 'cold', 'loader'),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg benchmark`."""
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    parser.add_argument(
        '--only', nargs='+', choices=_CASE_NAMES, default=_CASE_NAMES, help='run only these cases'
    )
    parser.add_argument('--turns', type=int, default=7, help='timed rounds per variant')
    parser.add_argument(
        '--batch-size', type=int, help='images per training step (default: GPU 16, CPU 4)'
    )
    parser.add_argument('--records', help='use the images and texts of this records file')
    parser.add_argument(
        '--image-root', metavar='DIR', help='base directory of the --records images'
    )
    parser.add_argument(
        '--onnx',
        action='store_true',
        help='in answer, stream and owl, also time exports in each installed runtime',
    )
    add_speed_options(parser.add_argument_group('options of one additional variant'))


def run(args: argparse.Namespace) -> None:
    """Print the report, then raise IrvgError if any variant failed."""
    for flag, value in (('--turns', args.turns), ('--batch-size', args.batch_size)):
        if value is not None and value < 1:
            raise InputError(f'{flag} must be at least 1, got {value}')

    from irvg_mm.benchmark.report import format_report, run_benchmark
    from irvg_mm.deployment.runtimes import require_packages, select_runtime

    if args.onnx:
        require_packages('onnxscript')
        select_runtime(None)
    # The default SIGTERM action skips the cleanup of child processes and model files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGNAL_EXIT_STATUS_OFFSET + signal.SIGTERM))
    report = run_benchmark(
        [name for name in _CASE_NAMES if name in args.only],
        round_count=args.turns,
        on_case_start=lambda title: print(f'timing {title}', file=sys.stderr),
        batch_size=args.batch_size,
        records_path=args.records,
        image_root=args.image_root,
        onnx=args.onnx,
        amp=args.amp,
        compile=args.compile,
    )
    print(json.dumps(report, indent=2) if args.json else format_report(report))
    if failed_rows := [row for row in report['rows'] if 'error' in row]:
        row = failed_rows[0]
        raise IrvgError(
            f'{row["case"]}, {row["variant"]}: {row["error"]} (failed variants: {len(failed_rows)})'
        )

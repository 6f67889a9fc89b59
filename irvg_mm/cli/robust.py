"""Add generated false alarms to records. The images are not needed."""

import argparse
from itertools import chain

from irvg_mm.errors import InputError
from irvg_mm.records.io import iter_input_paths
from irvg_mm.robust.builder import BENCHMARKS, RobustSetOptions, build_robust_set
from irvg_mm.robust.generator import FALSE_ALARM_MODES
from irvg_mm.utils.fileio import make_checksummed_output, validate_output_paths, write_checksum_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg robust` to `parser`."""
    parser.add_argument('records', metavar='RECORDS', help='labeled records, as JSON Lines')
    parser.add_argument(
        '--mode',
        choices=FALSE_ALARM_MODES,
        help='swap in an expression of another image, or edit one word of each expression',
    )
    parser.add_argument('--output', metavar='FILE', help='write the records and false alarms')
    parser.add_argument('--made-only', action='store_true', help='write only the false alarms')
    parser.add_argument('--seed', type=int, default=0, metavar='N', help='random seed (default: 0)')
    parser.add_argument(
        '--instances', metavar='FILE', help='COCO instances file, to avoid naming present objects'
    )
    parser.add_argument('--export-review', metavar='CSV', help='write false alarms for review')
    parser.add_argument('--reviewed', metavar='CSV', help='read false alarms from a reviewed file')
    parser.add_argument(
        '--benchmark',
        choices=BENCHMARKS,
        help="build a robust test set in the paper's proportions; RECORDS is the test split",
    )


def run(args: argparse.Namespace) -> None:
    """Build the robust set that `args` describes, and print a summary."""
    if not (args.output or args.export_review):
        raise InputError('specify --output FILE, --export-review CSV or both')
    if not (args.mode or args.benchmark or args.reviewed):
        raise InputError('specify --mode swap or --mode edit')
    if args.benchmark and args.mode == 'swap':
        raise InputError('--mode swap conflicts with --benchmark, whose false alarms are edits')
    if args.reviewed and args.instances:
        raise InputError('--instances has no effect with --reviewed; use it with --export-review')
    output_paths = [path for path in (args.output, args.export_review) if path]
    outputs = (make_checksummed_output(path, 'robust') for path in output_paths)
    input_paths = chain([args.instances, args.reviewed], iter_input_paths(args.records))
    validate_output_paths(outputs, input_paths, args.overwrite)
    options = RobustSetOptions(
        records=args.records,
        mode=args.mode or 'edit',
        seed=args.seed,
        instances=args.instances,
        reviewed=args.reviewed,
        benchmark=BENCHMARKS.get(args.benchmark),
        made_only=args.made_only,
        output=args.output,
        export_review=args.export_review,
    )
    summary = build_robust_set(options)
    for path in output_paths:
        write_checksum_file(path, 'robust')
    print('\n'.join(summary))

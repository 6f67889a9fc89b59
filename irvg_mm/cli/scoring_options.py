"""Options shared by `irvg score`, `irvg compare` and `irvg test`."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.records.io import iter_input_paths
from irvg_mm.records.metrics import Pair
from irvg_mm.records.pairing import stream_pairs
from irvg_mm.utils.fileio import OutputFile, has_embedded_checksum, validate_output_paths


def add_breakdown_options(parser: argparse.ArgumentParser) -> None:
    """Add --by, --report and --image-root to `parser`."""
    parser.add_argument(
        '--by',
        action='append',
        metavar='KEY',
        help='break the metrics down by this record key, or by targets, target_size or '
        'text_length; may be repeated',
    )
    parser.add_argument('--report', metavar='FILE.html', help='write an HTML error analysis report')
    parser.add_argument('--image-root', metavar='DIR', help='root of image paths, for --report')


def add_file_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of the commands that read predictions files to `parser`."""
    add_breakdown_options(parser)
    parser.add_argument(
        '--threshold', type=float, metavar='T', help='recompute "present" as score >= T'
    )
    parser.add_argument('--json', action='store_true', help='print one JSON object, not a table')
    parser.add_argument(
        '--skip-several-targets',
        action='store_true',
        help="exclude records with several boxes, and those whose family is 'plural'",
    )


def check_report_options(args: argparse.Namespace) -> None:
    """Raise InputError if --report or --image-root is invalid."""
    if args.report is not None:
        from irvg_mm.visualization.report import check_report_path

        check_report_path(args.report)
    if args.image_root is not None and args.report is None:
        raise InputError('--image-root requires --report; scoring opens no image')
    if args.image_root is not None and not Path(args.image_root).is_dir():
        raise InputError(f'{args.image_root}: the image root is not a directory')


def check_outputs(
    args: argparse.Namespace, prediction_paths: Sequence[str], outputs: Sequence[OutputFile] = ()
) -> None:
    """Raise InputError unless the report and the other `outputs` may be written."""
    check_report_options(args)
    report = [OutputFile(Path(args.report), has_embedded_checksum)] if args.report else []
    inputs = chain(map(Path, prediction_paths), iter_input_paths(args.records, args.image_root))
    validate_output_paths([*report, *outputs], inputs, args.overwrite)


def match_predictions(
    args: argparse.Namespace, records: Iterable[Record], path: str
) -> Iterator[Pair]:
    """Pair `records` with the predictions in `path`, applying the scoring options in `args`."""
    skipped: list[Record] = []
    on_several_targets = skipped.append if args.skip_several_targets else None
    yield from stream_pairs(records, path, args.threshold, on_several_targets)
    if args.skip_several_targets:
        print(f'excluded {len(skipped):,} records that refer to several targets', file=sys.stderr)


def write_html_report(args: argparse.Namespace, runs: Mapping[str, Sequence[Pair]]) -> None:
    """Write the --report file for `runs`, which maps run names to their pairs."""
    from irvg_mm.visualization.report import write_report

    write_report(
        args.report, runs, by=args.by or (), threshold=args.threshold, image_root=args.image_root
    )
    print(f'wrote {args.report}', file=sys.stderr)

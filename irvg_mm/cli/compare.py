"""Compare predictions files with the first one, and report which differences are significant."""

import argparse
import json
from dataclasses import asdict

from irvg_mm.cli.scoring_options import (
    add_file_options,
    check_outputs,
    match_predictions,
    write_html_report,
)
from irvg_mm.errors import InputError
from irvg_mm.records import read_records
from irvg_mm.records.metrics import shorten_file_names
from irvg_mm.utils.fileio import make_checksummed_output, write_checksum_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg compare` to `parser`."""
    parser.add_argument('records', metavar='RECORDS', help='labeled records, as JSON Lines')
    parser.add_argument(
        'predictions',
        nargs='+',
        metavar='PREDICTIONS',
        help='at least two files; the first is the baseline',
    )
    add_file_options(parser)
    parser.add_argument('--output', metavar='FILE', help='write the table as .md, .csv or .tex')


def run(args: argparse.Namespace) -> None:
    """Print the comparison, and write the table and the HTML report if requested."""
    from irvg_mm.records.comparing import compare
    from irvg_mm.records.tables import check_table_path, format_comparison, write_comparison

    if len(args.predictions) < 2:
        raise InputError('expected at least two predictions files; use `irvg score` for one')
    if args.output is not None:
        check_table_path(args.output)
    outputs = [make_checksummed_output(args.output, 'compare')] if args.output else []
    check_outputs(args, args.predictions, outputs)
    records = list(read_records(args.records))
    runs = {
        name: list(match_predictions(args, records, path))
        for name, path in zip(_make_run_names(args.predictions), args.predictions, strict=True)
    }
    comparison = compare(runs, args.by)
    if args.output:
        write_comparison(args.output, comparison)
        write_checksum_file(args.output, 'compare')
    if args.report:
        write_html_report(args, runs)
    print(json.dumps(asdict(comparison)) if args.json else format_comparison(comparison))


def _make_run_names(files: list[str]) -> list[str]:
    names = shorten_file_names(files)
    if len(set(names)) == len(names):
        return names
    return [f'{name} ({number})' for number, name in enumerate(names, 1)]

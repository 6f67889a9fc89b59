"""Compute the metrics of any tool's predictions, as percentages with 95% confidence intervals."""

import argparse
import json
from pathlib import Path

from irvg_mm.cli.scoring_options import (
    add_file_options,
    check_outputs,
    match_predictions,
    write_html_report,
)
from irvg_mm.records import read_records
from irvg_mm.records.metrics import EvaluationResults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg score` to `parser`."""
    parser.add_argument('records', metavar='RECORDS', help='labeled records, as JSON Lines')
    parser.add_argument(
        'predictions', metavar='PREDICTIONS', help='one line for each record, in any order'
    )
    add_file_options(parser)


def run(args: argparse.Namespace) -> None:
    """Print the metrics, and write the HTML report if requested."""
    check_outputs(args, [args.predictions])
    pairs = match_predictions(args, read_records(args.records), args.predictions)
    # Only the report needs all pairs in memory.
    report_pairs = list(pairs) if args.report else []
    results = EvaluationResults(report_pairs or pairs, args.by)

    from irvg_mm.records.intervals import add_intervals
    from irvg_mm.records.tables import format_metrics

    metrics = add_intervals(results.compute_metrics(), results)
    if args.report:
        write_html_report(args, {Path(args.predictions).stem: report_pairs})
    print(json.dumps(metrics) if args.json else format_metrics(metrics))

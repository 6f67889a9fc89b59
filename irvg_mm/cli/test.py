"""Test a checkpoint on a config's test set: print the metrics and write metrics.json."""

import argparse

from irvg_mm.cli.common_options import add_run_options, load_config_from_args
from irvg_mm.cli.scoring_options import add_breakdown_options, check_report_options
from irvg_mm.records.io import check_jsonl_output_suffix
from irvg_mm.records.tables import format_metrics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg test` to `parser`."""
    add_run_options(parser)
    parser.add_argument('checkpoint', help='the weights to test')
    parser.add_argument('--out', metavar='FILE', help='write the predictions as JSON Lines')
    parser.add_argument('--show-dir', metavar='DIR', help='save a visualization of each prediction')
    add_breakdown_options(parser)


def run(args: argparse.Namespace) -> None:
    """Test the checkpoint that `args` names, and print the metrics."""
    check_report_options(args)
    config = load_config_from_args(args)
    if args.out:
        check_jsonl_output_suffix(args.out)
        config.merge_from_dict({'test_evaluator.out_file': args.out})
    if args.by:
        config.merge_from_dict({'test_evaluator.by': args.by})
    if args.show_dir:
        hook_cfg = {'type': 'PredictionVisualizationHook', 'out_dir': args.show_dir}
        config.custom_hooks = [*(config.get('custom_hooks') or []), hook_cfg]

    from mmengine.dist import is_main_process

    from irvg_mm.apis.train import evaluate

    metrics = evaluate(
        config,
        args.checkpoint,
        amp=args.amp,
        intervals=True,
        report=args.report,
        image_root=args.image_root,
    )
    if is_main_process():
        print(format_metrics(metrics))

"""Train a tiny model on generated scenes, test it on unseen ones and write an HTML report."""

import argparse
import sys
from pathlib import Path

from irvg_mm.records.tables import format_metrics

_DEMO_CONFIG = 'irvg_plus/irvg-plus_tiny_shapes.py'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg demo` to `parser`."""
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'), metavar='DIR')


def run(args: argparse.Namespace) -> None:
    """Run the demo in `args.work_dir`, and print its metrics."""
    from irvg_mm.apis.config import CONFIG_ROOT, load_config
    from irvg_mm.apis.demo import run_demo

    config = load_config(CONFIG_ROOT / _DEMO_CONFIG)
    print(format_metrics(run_demo(config, args.work_dir, args.overwrite)))
    print(f'\nreport: {args.work_dir / "report.html"}', file=sys.stderr)
    print(f'model:  {args.work_dir / "model.pth"}', file=sys.stderr)

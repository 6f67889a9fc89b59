"""Visualize a config's samples as model inputs: augmented, padded, and with masked expressions."""

import argparse
import sys
from pathlib import Path

from irvg_mm.cli.common_options import add_config_options, load_config_from_args
from irvg_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg browse` to `parser`."""
    add_config_options(parser)
    parser.add_argument('--out-dir', type=Path, default=Path('work_dirs/browse'), metavar='DIR')
    parser.add_argument('--split', choices=['train', 'val', 'test'], default='train')
    parser.add_argument('--count', type=int, default=32, help='number of expressions (default: 32)')
    parser.add_argument('--epoch', type=int, default=1, help='the epoch to sample from')


def run(args: argparse.Namespace) -> None:
    """Save visualizations of the samples that `args` selects."""
    if min(args.count, args.epoch) < 1:
        raise InputError(
            f'--count and --epoch must be at least 1, got {args.count} and {args.epoch}'
        )
    config = load_config_from_args(args)

    from irvg_mm.apis.browse import browse_dataset

    paths = browse_dataset(
        config, args.out_dir, split=args.split, count=args.count, epoch=args.epoch
    )
    print(f'wrote {len(paths)} visualizations to {args.out_dir}', file=sys.stderr)

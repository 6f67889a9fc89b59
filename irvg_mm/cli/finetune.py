"""Fine-tune the starter on custom classes and publish it. Repeat the command to resume it.

The last line of the output is the path of the model.
"""

import argparse
import sys
from functools import partial

from irvg_mm.cli.common_options import add_config_overrides, parse_config_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg finetune`."""
    parser.add_argument('records', nargs='+', metavar='RECORDS', help='one or more records files')
    parser.add_argument('--output', required=True, metavar='FILE', help='such as mine.pth')
    parser.add_argument(
        '--model', default='starter', metavar='NAME|FILE', help='initial model (default: starter)'
    )
    parser.add_argument(
        '--work-dir',
        metavar='DIR',
        help='directory for the config, checkpoint and cache (default: mine-work for mine.pth)',
    )
    parser.add_argument(
        '--image-root', metavar='DIR', help="base for image paths (default: each file's directory)"
    )
    parser.add_argument(
        '--group-key',
        metavar='KEY',
        help='keep records with the same value of this key, such as a video name, in one split',
    )
    parser.add_argument(
        '--report', metavar='FILE.html', help='compare both models on the held-out images'
    )
    parser.add_argument('--seed', type=int, default=0, metavar='N', help='random seed (default: 0)')
    add_config_overrides(parser)


def run(args: argparse.Namespace) -> None:
    """Fine-tune the model, then print its test metrics and its path."""
    from irvg_mm.apis.finetune import finetune

    result = finetune(
        args.records,
        args.output,
        model=args.model,
        work_dir=args.work_dir,
        image_root=args.image_root,
        group_key=args.group_key,
        seed=args.seed,
        report=args.report,
        overrides=parse_config_overrides(args),
        overwrite=args.overwrite,
        log=partial(print, file=sys.stderr),
    )
    print(f'{result.summary}\n\n{result.path}')

"""Train a model from a config. The flags are those of MMDetection's train.py."""

import argparse

from irvg_mm.cli.common_options import add_run_options, load_config_from_args
from irvg_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg train` to `parser`."""
    add_run_options(parser)
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='scale the learning rate with the total batch size',
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='resume from this checkpoint, or from the latest one in the work directory',
    )


def run(args: argparse.Namespace) -> None:
    """Train the config that `args` names."""
    config = load_config_from_args(args)
    if args.amp:
        config.merge_from_dict({'optim_wrapper.type': 'AmpOptimWrapper'})
    if args.auto_scale_lr:
        if 'base_batch_size' not in config.get('auto_scale_lr', {}):
            raise InputError(f'{args.config}: --auto-scale-lr needs auto_scale_lr.base_batch_size')
        config.auto_scale_lr.enable = True
    if args.resume == 'auto':
        config.resume = 'auto'
    elif args.resume:
        config.update(resume=True, load_from=args.resume)

    from irvg_mm.apis.train import train

    train(config)

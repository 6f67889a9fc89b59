"""Train the tiny model with each component removed or added, and tabulate the test metrics.

Cells give the mean and the range over the seeds. An interrupted ablation skips finished runs.
"""

import argparse
import os
from pathlib import Path

from irvg_mm.errors import InputError

_MAX_DEFAULT_JOBS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg ablate` to `parser`."""
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/ablation'), metavar='DIR')
    parser.add_argument('--steps', type=int, default=800, help='steps per run (default: 800)')
    parser.add_argument('--seeds', type=int, default=3, help='runs per variant (default: 3)')
    parser.add_argument(
        '--jobs',
        type=int,
        default=min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS),
        help='concurrent runs, each on one core',
    )


def run(args: argparse.Namespace) -> None:
    """Run the ablation that `args` describes, and print its table."""
    if min(args.steps, args.seeds, args.jobs) < 1:
        raise InputError('--steps, --seeds and --jobs must be at least 1')

    from irvg_mm.apis.ablation import run_ablation

    options = {'steps': args.steps, 'seed_count': args.seeds, 'job_count': args.jobs}
    print(run_ablation(args.work_dir, **options, overwrite=args.overwrite))

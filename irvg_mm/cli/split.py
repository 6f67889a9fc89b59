"""Split records into train.jsonl, calibration.jsonl and test.jsonl, which share no image."""

import argparse
from pathlib import Path

from irvg_mm.records.io import iter_input_paths
from irvg_mm.records.split import DEFAULT_FRACTIONS, SPLIT_FILE_NAMES, SPLIT_NAMES, split_file
from irvg_mm.utils.fileio import make_checksummed_output, validate_output_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg split` to `parser`."""
    parser.add_argument('records', metavar='RECORDS', help='labeled records, as JSON Lines')
    parser.add_argument('--output-dir', required=True, metavar='DIR', help='output directory')
    parser.add_argument(
        '--fractions',
        type=float,
        nargs=len(SPLIT_NAMES),
        default=DEFAULT_FRACTIONS,
        metavar=tuple(name.upper() for name in SPLIT_NAMES),
        help=f'fractions of the records (default: {" ".join(map(str, DEFAULT_FRACTIONS))})',
    )
    parser.add_argument(
        '--group-key',
        metavar='KEY',
        help='also keep together records with the same value of this key, such as a patient ID',
    )
    parser.add_argument(
        '--image-root', metavar='DIR', help="root of image paths (default: the file's directory)"
    )
    parser.add_argument('--seed', type=int, default=0, metavar='N', help='random seed (default: 0)')


def run(args: argparse.Namespace) -> None:
    """Write the splits and print their sizes."""
    outputs = [make_checksummed_output(Path(args.output_dir, n), 'split') for n in SPLIT_FILE_NAMES]
    validate_output_paths(outputs, iter_input_paths(args.records, args.image_root), args.overwrite)
    splits = split_file(
        args.records,
        args.output_dir,
        fractions=args.fractions,
        group_key=args.group_key,
        seed=args.seed,
        image_root=args.image_root,
    )
    total_count = sum(split.record_count for split in splits)
    for path, record_count, absent_count, image_count in splits:
        print(
            f'{path}: {record_count:,} records ({record_count / total_count:.0%}), '
            f'{absent_count:,} of them absent, on {image_count:,} images'
        )

"""Validate records files and their images. Errors exit with status 2; warnings do not."""

import argparse

from irvg_mm.errors import InputError
from irvg_mm.utils.text import escape_unprintable

_MAX_PROBLEMS_PER_TYPE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg check` to `parser`."""
    parser.add_argument(
        'records',
        nargs='+',
        metavar='RECORDS',
        help='JSON Lines; several files are treated as splits, which must share no image',
    )
    parser.add_argument(
        '--image-root', metavar='DIR', help="root of image paths (default: each file's directory)"
    )
    parser.add_argument('--no-photos', action='store_true', help='do not open the images')
    parser.add_argument(
        '--allow-shared', action='store_true', help='only warn about images in several files'
    )
    parser.add_argument(
        '--all',
        action='store_true',
        help=f'list all problems, not {_MAX_PROBLEMS_PER_TYPE} per type',
    )


def run(args: argparse.Namespace) -> None:
    """Print the validation report, and raise its first error."""
    from irvg_mm.records.validation import validate_files

    report = validate_files(
        args.records,
        args.image_root,
        open_images=not args.no_photos,
        allow_shared=args.allow_shared,
    )
    for line in report.format_lines(None if args.all else _MAX_PROBLEMS_PER_TYPE):
        print(escape_unprintable(line))
    if errors := report.get_errors():
        suffix = f' (and {len(errors) - 1:,} more)' if len(errors) > 1 else ''
        raise InputError(errors[0].message + suffix)

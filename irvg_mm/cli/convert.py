"""Convert detection labels, benchmark annotations or a CSV file to records."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from irvg_mm.converters.base import Row, write_conversion
from irvg_mm.converters.formats import FLAGS, FORMATS
from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.utils.fileio import (
    OutputFile,
    make_checksummed_output,
    validate_output_paths,
    write_checksum_file,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg convert` to `parser`."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    lines = (f'  {name:<12} {entry.description}' for name, entry in FORMATS.items())
    parser.epilog = '\n'.join(['formats:', *lines])
    parser.add_argument('format', metavar='FORMAT', choices=FORMATS, help='a format listed below')
    parser.add_argument('source', metavar='SOURCE', type=Path, help='input file or directory')
    parser.add_argument(
        '--output', metavar='FILE', type=Path, required=True, help='output records, as JSON Lines'
    )
    for flag, options in FLAGS.items():
        options = options | {'help': f'{_list_formats(flag)}: {options["help"]}', 'default': None}
        parser.add_argument(_format_flag(flag), **options)


def run(args: argparse.Namespace) -> None:
    """Convert `args.source` to `args.output`, and print a summary."""
    flags = {flag: getattr(args, flag) for flag in FLAGS if getattr(args, flag) is not None}
    for flag in flags:
        if flag not in FORMATS[args.format].flags:
            raise InputError(
                f'{_format_flag(flag)} is for {_list_formats(flag)}, not {args.format}'
            )
    if args.split:
        flags['split'] = ','.join(args.split)
    if not args.source.exists():
        raise InputError(f'{args.source}: no such file or directory')
    output = make_checksummed_output(args.output, 'convert')
    validate_output_paths([output], [args.source, args.instances], overwrite=True)
    convert = FORMATS[args.format].load_converter()
    conversion = convert(args.source, args.output, **flags)
    validate_output_paths([output], conversion.inputs, args.overwrite)
    if args.overwrite and args.output.is_file():
        image_roots = [args.output.parent, args.source.parent, args.source]
        conversion.rows = _check_image_paths(conversion.rows, output, image_roots)
    try:
        write_conversion(conversion, args.source, args.output)
        write_checksum_file(args.output, 'convert')
    finally:  # The notes may explain an error.
        for note in conversion.summary.notes:
            print(note)
    print(conversion.summary.format_counts(args.output, conversion.benchmark))


def _check_image_paths(
    rows: Iterable[Row], output: OutputFile, image_roots: list[Path]
) -> Iterator[Row]:
    """Yield `rows`, and raise if `output` is one of their images, which are unknown beforehand."""
    checked_images = set()
    for row in rows:
        if isinstance(row, Record) and row.image not in checked_images:
            checked_images.add(row.image)
            paths = (root / row.image for root in image_roots)
            validate_output_paths([output], paths, overwrite=True)
        yield row


def _format_flag(flag: str) -> str:
    return f'--{flag.replace("_", "-")}'


def _list_formats(flag: str) -> str:
    return ', '.join(name for name, entry in FORMATS.items() if flag in entry.flags)

"""Convert a checkpoint to a shareable file, with a model card and an entry in metafile.yml."""

import argparse
import sys

from irvg_mm.cli.common_options import (
    add_device_and_import_arguments,
    check_single_match,
    import_custom_modules,
)
from irvg_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg publish` to `parser`."""
    parser.add_argument('checkpoint', help='a checkpoint, a published file, a zoo name or a URL')
    parser.add_argument(
        'output',
        nargs='?',
        help="DIRECTORY/NAME.pth, or a directory; by default the checkpoint's directory",
    )
    parser.add_argument(
        '--test',
        action='append',
        default=[],
        metavar='RECORDS',
        help='evaluate the published file on these records; may be repeated',
    )
    parser.add_argument('--image-root', metavar='DIR', help='base directory of the --test images')
    parser.add_argument('--config', help="evaluate the published file on this config's test set")
    parser.add_argument('--notes', metavar='FILE', help='Markdown to append to the model card')
    parser.add_argument(
        '--leave-out-frozen',
        action='store_true',
        help='reference, instead of storing, each tower that equals its Hugging Face hub weights',
    )
    parser.add_argument('--fp16', action='store_true', help='store matrices in half precision')
    parser.add_argument(
        '--centre-scores',
        action='store_true',
        help='shift the scores so that the threshold is 0.5; presence decisions do not change',
    )
    add_device_and_import_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Publish `args.checkpoint`, and print the path of the published file."""
    if args.image_root and not args.test:
        raise InputError('--image-root requires --test RECORDS')
    for records_path in args.test:
        check_single_match('--test', records_path, filter(None, (args.checkpoint, args.output)))

    from irvg_mm.apis.config import load_config
    from irvg_mm.apis.publish import publish_model

    import_custom_modules(args)
    publication = publish_model(
        args.checkpoint,
        args.output,
        tests=args.test,
        image_root=args.image_root,
        config=load_config(args.config) if args.config else None,
        notes=args.notes,
        leave_out_frozen=args.leave_out_frozen,
        fp16=args.fp16,
        center_scores=args.centre_scores,
        device=args.device,
        overwrite=args.overwrite,
    )
    for tower, entry in publication.meta['omitted_towers'].items():
        print(f'omitted the {tower} tower, which equals {entry["name"]}', file=sys.stderr)
    if not publication.evaluations:
        print('note: the file was not tested; use --test or --config', file=sys.stderr)
    print(f'wrote {publication.name}.md and metafile.yml next to the model', file=sys.stderr)
    print(publication.path)

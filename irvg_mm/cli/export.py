"""Export a model to ONNX files, which `irvg predict --model OUTPUT_DIR` can run."""

import argparse

from irvg_mm.cli.common_options import RUNTIME_NAMES, add_import_argument, import_custom_modules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg export`."""
    parser.add_argument('model', help='checkpoint, published file, model zoo name or URL')
    parser.add_argument('output_dir', help='new or empty directory, or an export to replace')
    parser.add_argument(
        '--config', help='build the model from this config instead of the spec stored in its file'
    )
    parser.add_argument(
        '--runtime',
        choices=RUNTIME_NAMES,
        help='verify the export in this runtime only (default: in every installed runtime)',
    )
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Export the model and print the output directory."""
    from irvg_mm.apis.exporting import export_model

    import_custom_modules(args)
    model, weights = (args.config, args.model) if args.config else (args.model, None)
    directory = export_model(
        model, args.output_dir, weights, overwrite=args.overwrite, runtime=args.runtime
    )
    print(directory)

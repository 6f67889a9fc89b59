"""Ground expressions in images or a video, or predict every record of a file."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from irvg_mm.cli.common_options import (
    StoreOnce,
    add_inferencer_arguments,
    check_model_arguments,
    check_single_match,
    load_inferencer,
)
from irvg_mm.cli.positional_arguments import Positionals, split_positionals
from irvg_mm.converters.csv import is_csv_path, write_prediction_csv
from irvg_mm.errors import InputError
from irvg_mm.records import read_records
from irvg_mm.records.io import check_jsonl_output_suffix, make_predictions_output, write_predictions
from irvg_mm.utils.fileio import OutputFile, is_regular_file, is_stream_path, validate_output_paths
from irvg_mm.utils.text import check_expression
from irvg_mm.utils.video_io import DEFAULT_FRAME_INTERVAL, check_video, is_video_path
from irvg_mm.visualization.text import format_prediction, format_video_summary
from irvg_mm.visualization.video import get_video_output

if TYPE_CHECKING:
    from irvg_mm.apis.inference_inputs import ImageRequest, InferenceOptions, PairedInputs
    from irvg_mm.apis.inference_results import PredictionLine

# Seconds between progress bar updates, when stderr is a terminal and when it is a log file.
_TERMINAL_REFRESH_INTERVAL = 0.1
_LOG_REFRESH_INTERVAL = 30


class _Job(NamedTuple):
    requests: Iterable['ImageRequest']
    line_count: int | None  # None for a pipe
    has_multiple_images: bool
    single_text: str | None = None  # set if all lines have the same text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg predict`."""
    parser.add_argument(
        'positionals',
        nargs='*',
        metavar='IMAGE|TEXT',
        help='images, directories or one video, and expressions; quote each expression',
    )
    parser.add_argument(
        '--text',
        dest='texts',
        action='append',
        default=[],
        metavar='TEXT',
        help='an expression, even if it looks like a path',
    )
    parser.add_argument(
        '--input', action=StoreOnce, metavar='RECORDS', help='records file; boxes are optional'
    )
    parser.add_argument(
        '--output',
        action=StoreOnce,
        metavar='PREDICTIONS',
        help='write the predictions to this file, as CSV if it ends in .csv, else as JSON Lines',
    )
    parser.add_argument(
        '--every',
        type=float,
        metavar='SECONDS',
        help=f'video sampling interval, or 0 for all frames (default: {DEFAULT_FRAME_INTERVAL:g})',
    )
    parser.add_argument('--image-root', metavar='DIR', help="base for --input's image paths")
    parser.add_argument('--json', action='store_true', help='print predictions as JSON Lines')
    parser.add_argument('--out-dir', metavar='DIR', help='save visualizations in this directory')
    parser.add_argument('--heatmaps', action='store_true', help='add heatmaps to visualizations')
    parser.add_argument(
        '--threshold',
        type=float,
        metavar='SCORE',
        help='presence threshold, from 0 to 1 (default: the one stored in the model)',
    )
    parser.add_argument(
        '--top-k', type=int, metavar='K', help='add the K next best boxes, with their scores'
    )
    parser.add_argument('--batch-size', type=int, default=1, help='images per forward pass')
    add_inferencer_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Validate the inputs and output paths, and only then load the model and predict."""
    _check_arguments(args)
    from irvg_mm.apis.inference_inputs import InferenceOptions

    options = InferenceOptions(
        args.batch_size,
        args.threshold,
        args.top_k,
        args.out_dir,
        heatmaps=args.heatmaps,
        overwrite=args.overwrite,
    )
    positionals = None if args.input else split_positionals(args.positionals, args.texts)
    if positionals and (video_path := _find_video(positionals.paths)):
        _predict_video(args, video_path, positionals, options)
        return
    if args.every is not None:
        raise InputError('--every applies only to a video, such as video.mp4')
    job = _create_images_job(positionals) if positionals else _create_records_job(args)
    outputs = chain(_list_prediction_outputs(args), _iter_visualizations(args, positionals))
    validate_output_paths(outputs, _iter_input_paths(args, positionals), args.overwrite)
    inferencer = load_inferencer(args)
    if job.single_text:
        inferencer.check_text(job.single_text)
    lines = (result.line for result in inferencer.run_requests(job.requests, options))
    _write_lines(args, lines, job.line_count, has_multiple_images=job.has_multiple_images)


def _check_arguments(args: argparse.Namespace) -> None:
    check_model_arguments(args, args.positionals)
    check_single_match('--input', args.input, args.positionals)
    if args.output:
        if Path(args.output).is_dir():
            raise InputError(f'{args.output}: the path is a directory; --output takes a file name')
        if not is_csv_path(args.output):
            check_jsonl_output_suffix(args.output)
        if args.output.lower().endswith(('.jsonl', '.json', '.csv')):
            check_single_match('--output', args.output, args.positionals)
    if args.heatmaps and not args.out_dir:
        raise InputError('--heatmaps requires --out-dir')
    if args.input and (args.positionals or args.texts):
        raise InputError('pass either images and expressions or --input RECORDS, not both')


def _find_video(paths: list[str]) -> str | None:
    return next((path for path in paths if is_video_path(path) and not Path(path).is_dir()), None)


def _predict_video(
    args: argparse.Namespace, path: str, positionals: Positionals, options: 'InferenceOptions'
) -> None:
    if len(positionals.paths) > 1:
        raise InputError(f'{path}: pass one video at a time, without images')
    if args.heatmaps:
        raise InputError(f'{path}: --heatmaps is not supported for a video')
    every = DEFAULT_FRAME_INTERVAL if args.every is None else args.every
    for text in positionals.texts:
        check_expression(text)
    check_video(path, every, will_encode=bool(args.out_dir))
    outputs = _list_prediction_outputs(args)
    outputs += [get_video_output(args.out_dir, path)] if args.out_dir else []
    validate_output_paths(outputs, _iter_input_paths(args, positionals), args.overwrite)
    lines = load_inferencer(args).run_video(path, positionals.texts, every, options)
    _write_lines(args, lines, None, has_multiple_images=True, is_video=True)


def _create_records_job(args: argparse.Namespace) -> _Job:
    from irvg_mm.apis.inference_inputs import iter_request_chunks

    line_count = None
    if not _is_pipe(args.input):
        line_count = sum(1 for _ in read_records(args.input, require_boxes=False))
        if not line_count:
            raise InputError(f'{args.input}: there are no records')
    chunks = iter_request_chunks(read_records(args.input, require_boxes=False), args.image_root)
    return _Job(chain.from_iterable(chunks), line_count, has_multiple_images=True)


def _create_images_job(positionals: Positionals) -> _Job:
    paired = _pair_positionals(positionals)
    if paired.single_text:
        check_expression(paired.single_text)
    for warning in positionals.warnings + paired.warnings:
        print(f'note: {warning}', file=sys.stderr)
    path, *other_paths = positionals.paths
    if other_paths or Path(path).is_dir():
        return _Job(paired.requests, paired.line_count, True, paired.single_text)
    (request,) = paired.requests
    if _is_pipe(path):
        request = request._replace(source=request.load_image().pixels)
    else:
        request.load_image(decode_size=1)  # the cheapest check that the image can be decoded
    return _Job([request], paired.line_count, False, paired.single_text)


def _pair_positionals(positionals: Positionals) -> 'PairedInputs':
    from irvg_mm.apis.inference_inputs import pair_inputs

    return pair_inputs(positionals.paths, [positionals.texts] * len(positionals.paths))


def _is_pipe(name: str) -> bool:
    """Return whether the file can be read only once."""
    path = Path(name)
    return path.is_fifo() or path.is_char_device() or path.is_socket()


def _iter_requests(
    args: argparse.Namespace, positionals: Positionals | None
) -> Iterator['ImageRequest']:
    """Yield the job's requests once more, without consuming a pipe."""
    from irvg_mm.apis.inference_inputs import iter_request_chunks

    if positionals:
        yield from _pair_positionals(positionals).requests
    elif not _is_pipe(args.input):
        records = read_records(args.input, require_boxes=False)
        yield from chain.from_iterable(iter_request_chunks(records, args.image_root))


def _iter_input_paths(
    args: argparse.Namespace, positionals: Positionals | None
) -> Iterator[str | Path | None]:
    yield from (args.input, args.model, *args.imports)
    if args.model and Path(args.model).is_dir():
        yield from Path(args.model).iterdir()
    yield from (request.path for request in _iter_requests(args, positionals))


def _iter_visualizations(
    args: argparse.Namespace, positionals: Positionals | None
) -> Iterator[OutputFile]:
    from irvg_mm.apis.inference_results import list_visualization_outputs

    if args.out_dir and Path(args.out_dir).is_dir():
        for request in _iter_requests(args, positionals):
            yield from list_visualization_outputs(args.out_dir, request)


def _list_prediction_outputs(args: argparse.Namespace) -> list[OutputFile]:
    return [make_predictions_output(args.output)] if args.output else []


def _write_lines(
    args: argparse.Namespace,
    lines: Iterable['PredictionLine'],
    line_count: int | None,
    *,
    has_multiple_images: bool,
    is_video: bool = False,
) -> None:
    """Write `lines` to `--output` or stdout, then raise `InputError` if any was an error line."""
    errors = _ErrorCounter()
    interval = _TERMINAL_REFRESH_INTERVAL if sys.stderr.isatty() else _LOG_REFRESH_INTERVAL
    disable = not has_multiple_images
    with tqdm(
        lines, total=line_count, unit='line', disable=disable, mininterval=interval, miniters=1
    ) as progress:
        lines = errors.track_lines(progress, args.output)
        if args.output and is_csv_path(args.output):
            row_count = write_prediction_csv(args.output, lines, is_video=is_video)
            print(f'wrote {row_count} rows to {args.output}', file=sys.stderr)
        elif args.output:
            line_count = write_predictions(args.output, lines)
            print(f'wrote {line_count} lines to {args.output}', file=sys.stderr)
        elif is_video and not args.json:
            print(*format_video_summary(lines), sep='\n')
        else:
            # On a terminal, `print` would interleave the lines with the progress bar.
            print_line = tqdm.write if sys.stdout.isatty() else print
            format_text = partial(format_prediction, include_image=has_multiple_images)
            for line in lines:
                print_line(json.dumps(line) if args.json else format_text(line))
    if errors.count:
        raise InputError(f'{errors.first_message} (failed lines: {errors.count})')


class _ErrorCounter:
    """Counts error lines. It stores only the first message, so that memory stays bounded."""

    first_message = ''
    count = 0

    def track_lines(
        self, lines: Iterable['PredictionLine'], output: str | None
    ) -> Iterator['PredictionLine']:
        """Yield `lines`. If all are errors, raise before they can replace the file `output`."""
        has_prediction = False
        for line in lines:
            if 'error' in line:
                self.first_message = self.first_message or line['error']
                self.count += 1
            else:
                has_prediction = True
            yield line
        if not has_prediction and output and is_regular_file(output) and not is_stream_path(output):
            reason = self.first_message or 'there are no records'
            raise InputError(f'{reason} (failed lines: {self.count}); {output} is unchanged')

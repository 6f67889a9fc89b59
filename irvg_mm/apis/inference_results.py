"""Converts the model's outputs to prediction lines and visualizations, for images and videos."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import batched, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmdet.structures import DetDataSample
from PIL import Image

from irvg_mm.apis.inference_inputs import ImageRequest, InferenceOptions
from irvg_mm.errors import InputError
from irvg_mm.models.detectors.postprocess import select_alternatives
from irvg_mm.records import Record, make_error_line
from irvg_mm.records.io import make_predictions_output
from irvg_mm.structures.data_samples import build_result_sample
from irvg_mm.utils.fileio import OutputFile, validate_output_paths
from irvg_mm.utils.video_io import VideoFrame, read_frames
from irvg_mm.visualization.drawing import (
    get_visualization_output,
    save_visualization,
    visualize_record,
)
from irvg_mm.visualization.video import get_video_output, open_video_writer

PredictionLine = dict[str, Any]


class InferenceResult(NamedTuple):
    """The result for one (image, text) pair.

    Attributes:
        line: The prediction as JSON data, or an error line with the key `error`.
        visualization: Set if `InferenceOptions.return_visualizations`, except for an error.
        data_sample: Set if `InferenceOptions.return_data_samples`, except for an error.
        is_image_error: Whether `line` is an error caused by the image rather than the text.
    """

    line: PredictionLine
    visualization: Image.Image | None = None
    data_sample: DetDataSample | None = None
    is_image_error: bool = False

    def to_data_sample(self) -> DetDataSample:
        """Return `data_sample`, or for an error a sample with `error` and no `pred_instances`."""
        if self.data_sample is not None:
            return self.data_sample
        image, text, error = (self.line[key] for key in ('image', 'text', 'error'))
        return DetDataSample(metainfo={'img_path': image, 'text': text, 'error': error})


def build_result(
    sample: DetDataSample, pixels: np.ndarray, options: InferenceOptions, source_id: str = ''
) -> InferenceResult:
    """Apply `options` to the model's output `sample`, drawing on `pixels` if requested.

    `pixels` is (H, W, 3) BGR. `source_id`, from `ImageRequest.compute_source_ids`, identifies a
    saved visualization.
    """
    result = sample.result
    prediction = result.prediction
    # Setting the threshold on the model instead would affect concurrent calls.
    if options.threshold is not None:
        prediction = prediction.with_threshold(options.threshold)
    if options.top_k:
        if result.ranked_boxes is None:
            raise InputError('an export of format 1 does not support top-k; export the model again')
        reported_boxes = prediction.boxes or [prediction.candidate]
        alternatives = select_alternatives(result.ranked_boxes, reported_boxes, options.top_k)
        prediction = replace(prediction, extra=prediction.extra | {'alternatives': alternatives})
    data_sample = visualization = None
    if options.return_data_samples:
        data_sample = build_result_sample(replace(result, prediction=prediction), sample.ori_shape)
    if options.needs_visualization:
        visualization = visualize_record(
            pixels,
            result.record,
            prediction if options.draw_prediction else None,
            centerpoint=result.heatmap,
            fusion_map=result.fusion_map,
            max_size=options.max_visualization_size,
        )
        if options.output_directory:
            directory, line_number = Path(options.output_directory), result.index + 1
            save_visualization(
                directory,
                line_number,
                result.record,
                visualization,
                source_id=source_id,
                overwrite=options.overwrite,
            )
    visualization = visualization if options.return_visualizations else None
    return InferenceResult(prediction.to_json(), visualization, data_sample)


def build_error_result(
    record: Record, error: InputError, *, is_image_error: bool = False, add_location: bool = True
) -> InferenceResult:
    """Report `error` for `record`, prefixed with its file and line if `add_location`."""
    message = f'{record.location}: {error}' if add_location and record.source else error
    line = make_error_line(record.image, record.text, message)
    return InferenceResult(line, is_image_error=is_image_error)


def list_visualization_outputs(directory: str | Path, request: ImageRequest) -> list[OutputFile]:
    """Describe the files in `directory` that the visualizations of `request` will be saved to."""
    source_ids = request.compute_source_ids()
    return [
        get_visualization_output(directory, index + 1, record, source_ids[index])
        for index, record in zip(request.indices, request.records, strict=True)
    ]


def validate_request_outputs(
    requests: Iterable[ImageRequest],
    options: InferenceOptions,
    model_paths: Iterable[str | Path | None],
    predictions_path: Path | None = None,
) -> None:
    """Apply `validate_output_paths` to `predictions_path` and the visualizations of `requests`."""
    outputs = [make_predictions_output(predictions_path)] if predictions_path else []
    input_paths = list(model_paths)
    for request in requests:
        input_paths += [request.path, request.records[0].source]
        if directory := options.output_directory:
            outputs += list_visualization_outputs(directory, request)
    validate_output_paths(outputs, input_paths, options.overwrite)


def iter_video_lines(
    run_requests: Callable[[Iterable[ImageRequest], InferenceOptions], Iterator[InferenceResult]],
    path: str | Path,
    texts: list[str],
    interval: float,
    options: InferenceOptions,
) -> Iterator[PredictionLine]:
    """Yield a line per sampled frame and text, holding at most one batch of frames in memory.

    Args:
        run_requests: `GroundingInferencer.run_requests`, which gets one request per frame.
        path: The video. If it is truncated, the output ends with an error line per text.
        texts: The expressions to ground in each frame.
        interval: The time between sampled frames in seconds, or 0 for all frames.
        options: Its `output_directory` receives an annotated video instead of images.
    """
    records = [Record(str(path), text, None) for text in texts]
    pending_frames: deque[VideoFrame] = deque()
    decode_errors: list[InputError] = []

    def iter_requests() -> Iterator[ImageRequest]:
        line_indices = count()
        try:
            for frame in read_frames(path, interval):
                pending_frames.append(frame)
                yield ImageRequest(frame.pixels, records, list(islice(line_indices, len(records))))
        except InputError as error:
            decode_errors.append(error)  # Reported after the pending frames.

    frame_options = replace(options, output_directory=None, cache_texts=True)
    results = run_requests(iter_requests(), frame_options)
    output = get_video_output(options.output_directory, path) if options.output_directory else None
    with open_video_writer(output.path, path) if output else nullcontext() as write_frame:
        for frame_results in batched(results, len(records)):
            frame = pending_frames.popleft()
            frame_fields = {'frame': frame.frame_index, 'time': frame.time}
            lines = [result.line | frame_fields for result in frame_results]
            if write_frame:
                write_frame(frame, lines)
            yield from lines
    for error in decode_errors:
        yield from (make_error_line(str(path), text, error) for text in texts)

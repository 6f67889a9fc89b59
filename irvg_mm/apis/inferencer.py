"""Runs a trained model or an ONNX export on images, records and videos."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from tqdm import tqdm

from irvg_mm.apis.inference_inputs import (
    ImageRequest,
    ImageSource,
    InferenceOptions,
    TextsArgument,
    check_path_type,
    check_unsupported_keywords,
    iter_request_chunks,
    pair_inputs,
    parse_records,
    parse_texts,
)
from irvg_mm.apis.inference_results import (
    InferenceResult,
    PredictionLine,
    build_error_result,
    build_result,
    iter_video_lines,
    validate_request_outputs,
)
from irvg_mm.apis.model_zoo import load_model
from irvg_mm.datasets.transforms import build_pipeline_input, check_image_size
from irvg_mm.deployment.exported_model import ExportedModel, use_single_torch_thread
from irvg_mm.deployment.manifest import is_export
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.device import get_amp_dtype
from irvg_mm.models.utils.feature_cache import LRUImageFeatureCache, TextFeatureCache
from irvg_mm.records import Record
from irvg_mm.records.io import write_predictions
from irvg_mm.records.photos import DecodedImage
from irvg_mm.structures import Expression
from irvg_mm.utils.fileio import validate_output_paths
from irvg_mm.utils.text import check_expression, detect_vocabulary_scripts
from irvg_mm.utils.video_io import DEFAULT_FRAME_INTERVAL, check_video
from irvg_mm.visualization.video import get_video_output

DEFAULT_MODEL = 'starter'

_LOGGER = logging.getLogger(__name__)
# PyTorch stores CUDA graphs per thread, and older versions support only the first such thread.
_CUDA_GRAPH_THREAD = ThreadPoolExecutor(1, thread_name_prefix='irvg-graphs')
_PROGRESS_DELAY_SECONDS = 2


class GroundingInferencer:
    """Predicts the boxes that an expression refers to, or that its target is absent.

    Args:
        model: A checkpoint, a published file, a zoo name, a URL or an export directory; or a
            config, if `weights` is given. Defaults to `starter`. An export supports neither
            heatmaps, `amp` nor `compile`.
        weights: A checkpoint, a published file, a zoo name or a URL.
        device: Defaults to a GPU if one is available, and to the CPU for an export.
        show_progress: Whether a long call shows a progress bar when stderr is a terminal.
        cached_photos: The number of images in the LRU cache of the image tower's outputs.
        amp: Whether to autocast to bf16, or to fp16 on a GPU without bf16. Outputs stay fp32.
        compile: True, or the options of `torch.compile`, such as `{'mode': 'reduce-overhead'}`.
        runtime: 'onnxruntime' or 'openvino', for an export. Defaults to OpenVINO on a CPU, if it
            is installed.
        **unsupported: Other keywords of `DetInferencer`, accepted with their default values only.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        weights: str | Path | None = None,
        device: str | None = None,
        *,
        show_progress: bool = True,
        cached_photos: int = 16,
        amp: bool = False,
        compile: bool | dict[str, Any] = False,
        runtime: str | None = None,
        **unsupported: object,
    ) -> None:
        check_unsupported_keywords(unsupported)
        check_path_type('model', model)
        check_path_type('weights', weights)
        if model is None:
            model, weights = weights, None
        if cached_photos < 0:
            raise InputError(f'cached_photos must be at least 0, got {cached_photos}')
        self.show_progress = show_progress
        self.amp = amp
        self._model_paths = model, weights
        self.model: IRVG | ExportedModel
        if model and is_export(model):
            is_option_set = {'amp': amp, 'compile': compile is not False, 'weights': weights}
            if option_name := next(filter(is_option_set.get, is_option_set), None):
                raise InputError(f'{model}: an export does not support {option_name}')
            self.model = ExportedModel(model, device, runtime)
            self.pipeline = self.model.pipeline
            image_tower = self.model.extract_image_features
        else:
            source = DEFAULT_MODEL if model is None else model
            if runtime is not None:
                raise InputError(f'{source}: runtime requires a directory written by irvg export')
            self.model, self.pipeline = load_model(source, weights)
            try:
                self.model.to(torch.device(device or get_device()))
            except (RuntimeError, AssertionError) as error:
                raise InputError(f'cannot use device {device!r}: {error}') from None
            if compile is not False:
                _CUDA_GRAPH_THREAD.submit(self.model.compile_network, compile).result()
            image_tower = self.model.towers['image']
        self._image_cache = LRUImageFeatureCache(image_tower, cached_photos)

    @property
    def is_exported(self) -> bool:
        """Whether `model` is an ONNX export."""
        return isinstance(self.model, ExportedModel)

    @cached_property
    def scripts(self) -> set[str]:
        """The Unicode scripts that the model supports, such as 'Latin'."""
        preprocessor = self.model.data_preprocessor
        return preprocessor.scripts or detect_vocabulary_scripts(preprocessor.tokenizer)

    def check_text(self, text: str) -> None:
        """Raise `InputError` if `text` is malformed or entirely in an unsupported script."""
        check_expression(text, self.scripts)

    def __call__(
        self,
        inputs: ImageSource | Sequence[ImageSource],
        batch_size: int = 1,
        *,
        texts: TextsArgument,
        channel_order: str = 'bgr',
        pred_score_thr: float | None = None,
        top_k: int | None = None,
        out_dir: str | Path | None = None,
        heatmaps: bool = False,
        return_vis: bool = False,
        return_datasamples: bool = False,
        draw_pred: bool = True,
        no_save_vis: bool = False,
        no_save_pred: bool = True,
        print_result: bool = False,
        overwrite: bool = False,
        **unsupported: object,
    ) -> dict[str, list[Any]]:
        """Ground `texts` in `inputs`.

        Args:
            inputs: An image path, a directory, encoded bytes, an (H, W, 3) uint8 array or a PIL
                image; or a list of these.
            batch_size: The number of images per forward pass. It does not affect predictions.
            texts: For a single image or directory, one text or a list of texts. For a list of
                inputs, one text for all, or one entry (a text or a list of texts) per input.
            channel_order: The channel order of array inputs: 'bgr' or 'rgb'.
            pred_score_thr: The presence threshold. Defaults to the one stored in the model.
            top_k: Add `alternatives`: up to this many next best boxes, with their scores.
            out_dir: The directory for visualizations and `predictions.jsonl`.
            heatmaps: Add the model's heatmaps to each visualization.
            return_vis: Also return 'visualization': an RGB array per line, or None for an error.
            return_datasamples: Return each prediction as a `DetDataSample` with `pred_instances`.
            draw_pred: Draw the prediction in each visualization.
            no_save_vis: Do not save visualizations to `out_dir`.
            no_save_pred: Do not save `predictions.jsonl` to `out_dir`.
            print_result: Print each prediction line.
            overwrite: Replace files in `out_dir` that irvg_mm did not write, except for inputs.
            **unsupported: Other keywords of `DetInferencer`, with their default values only.

        Returns:
            `{'predictions': [...]}`, with one line per (image, text) pair in input order. Boxes
            are xyxy, in pixels of the original image. The line of an invalid pair has `error`.

        Raises:
            InputError: If an option is invalid, or the only image or the only text is.
        """
        check_unsupported_keywords(unsupported)
        check_path_type('out_dir', out_dir)
        if not no_save_pred and not out_dir:
            raise InputError('no_save_pred=False requires out_dir=')
        if str(channel_order).lower() not in ('bgr', 'rgb'):
            raise InputError(f"channel_order must be 'bgr' or 'rgb', got {channel_order!r}")
        options = InferenceOptions(
            batch_size,
            pred_score_thr,
            top_k,
            None if no_save_vis else out_dir,
            overwrite=overwrite,
            heatmaps=heatmaps,
            draw_prediction=draw_pred,
            return_visualizations=return_vis,
            return_data_samples=return_datasamples,
        )
        paired_inputs = pair_inputs(inputs, texts)
        if paired_inputs.single_text:
            self.check_text(paired_inputs.single_text)
        for warning in paired_inputs.warnings:
            _LOGGER.warning(warning)
        is_rgb = str(channel_order).lower() == 'rgb'
        requests = [request._replace(is_rgb=is_rgb) for request in paired_inputs.requests]
        predictions_path = None
        if out_dir and not no_save_pred:
            predictions_path = Path(out_dir, 'predictions.jsonl')
        validate_request_outputs(requests, options, self._model_paths, predictions_path)
        results = self.run_requests(requests, options)
        hide_progress = None if self.show_progress else True  # None: unless stderr is a terminal
        progress = tqdm(
            results,
            total=paired_inputs.line_count,
            disable=hide_progress,
            delay=_PROGRESS_DELAY_SECONDS,
        )
        lines, predictions, visualizations = [], [], []
        for result in progress:
            if paired_inputs.image_count == 1 and result.is_image_error:
                raise InputError(result.line['error'])
            if print_result:
                tqdm.write(json.dumps(result.line))
            lines.append(result.line)
            predictions.append(result.to_data_sample() if return_datasamples else result.line)
            visualizations.append(np.array(result.visualization) if result.visualization else None)
        has_only_errors = all('error' in line for line in lines)
        if predictions_path and predictions_path.exists() and has_only_errors:
            _LOGGER.warning(f'{predictions_path} is unchanged, since no input could be predicted')
        elif predictions_path:
            write_predictions(predictions_path, lines)
        if return_vis:
            return {'predictions': predictions, 'visualization': visualizations}
        return {'predictions': predictions}

    def stream(
        self,
        records: Iterable[Record | Mapping[str, Any]],
        batch_size: int = 1,
        *,
        image_root: str | Path | None = None,
        pred_score_thr: float | None = None,
        top_k: int | None = None,
        out_dir: str | Path | None = None,
        heatmaps: bool = False,
        overwrite: bool = False,
    ) -> Iterator[PredictionLine]:
        """Yield one prediction line or error line per record, in order and in bounded memory.

        Each of `records` is a `Record`, or a dict with `image` and `text`. Relative image paths
        are resolved against `image_root`. The other arguments are those of `__call__`.
        """
        options = InferenceOptions(
            batch_size, pred_score_thr, top_k, out_dir, heatmaps=heatmaps, overwrite=overwrite
        )
        check_path_type('image_root', image_root)
        chunks = iter_request_chunks(parse_records(records), image_root)

        def iter_requests() -> Iterator[ImageRequest]:
            for requests in chunks:
                validate_request_outputs(requests, options, self._model_paths)
                yield from requests

        return (result.line for result in self.run_requests(iter_requests(), options))

    def stream_clip(
        self,
        clip: str | Path,
        batch_size: int = 1,
        *,
        texts: str | Sequence[str],
        every: float = DEFAULT_FRAME_INTERVAL,
        pred_score_thr: float | None = None,
        top_k: int | None = None,
        out_dir: str | Path | None = None,
        overwrite: bool = False,
    ) -> Iterator[PredictionLine]:
        """Sample the video `clip` once per `every` seconds, and yield a line per frame and text.

        Each line also has `frame` and `time`. A truncated video ends with error lines. `out_dir`
        receives an annotated video once the iterator is exhausted. The other arguments are those
        of `__call__`.
        """
        options = InferenceOptions(batch_size, pred_score_thr, top_k, out_dir)
        check_path_type('clip', clip)
        check_video(clip, every, will_encode=bool(out_dir))
        if out_dir:
            output = get_video_output(out_dir, clip)
            validate_output_paths([output], [clip, *self._model_paths], overwrite)
        return self.run_video(clip, texts, every, options)

    def run_video(
        self,
        path: str | Path,
        texts: str | Sequence[str],
        interval: float,
        options: InferenceOptions,
    ) -> Iterator[PredictionLine]:
        """Like `stream_clip`, for a caller that has validated the video and the output path."""
        unique_texts = list(dict.fromkeys(parse_texts(texts, str(path))))
        for text in unique_texts:
            self.check_text(text)
        return iter_video_lines(self.run_requests, path, unique_texts, interval, options)

    def run_requests(
        self, requests: Iterable[ImageRequest], options: InferenceOptions
    ) -> Iterator[InferenceResult]:
        """Lazily yield one result per record of `requests`, ordered by `ImageRequest.indices`."""
        if options.heatmaps and self.is_exported:
            raise InputError('an export has no heatmaps; use the model that it was exported from')
        return self._iter_results(iter(requests), options)

    def _iter_results(
        self, requests: Iterator[ImageRequest], options: InferenceOptions
    ) -> Iterator[InferenceResult]:
        # This cache is local to the call, so a later weight update cannot make it stale.
        text_cache = None
        if options.cache_texts and isinstance(self.model, IRVG):
            text_cache = TextFeatureCache(self.model.towers['text'])
        next_index = 0
        reorder_buffer: dict[int, InferenceResult] = {}
        while batch := list(islice(requests, options.batch_size)):
            for index, result in self._run_batch(batch, options, text_cache):
                reorder_buffer[index] = result
                while next_index in reorder_buffer:
                    yield reorder_buffer.pop(next_index)
                    next_index += 1

    def _run_batch(
        self,
        batch: list[ImageRequest],
        options: InferenceOptions,
        text_cache: TextFeatureCache | None,
    ) -> Iterator[tuple[int, InferenceResult]]:
        """Yield (index, result) pairs, starting with the errors."""
        model_inputs = []
        pixels_by_index: dict[int, np.ndarray] = {}
        source_ids: dict[int, str] = {}
        for request in batch:
            valid_records = {}
            for index, record in zip(request.indices, request.records, strict=True):
                try:
                    self.check_text(record.text)
                    valid_records[index] = record
                except InputError as error:
                    yield index, build_error_result(record, error)
            if not valid_records:
                continue
            image = None
            try:
                image, pixels_to_draw = self._load_image(request, options)
                for record in request.records:
                    check_image_size(record, image)
            except InputError as error:
                # The message of a size mismatch already starts with the record's location.
                error_options = {'is_image_error': True, 'add_location': image is None}
                for index, record in valid_records.items():
                    yield index, build_error_result(record, error, **error_options)
                continue
            expressions = [
                Expression(record, record.text, index=index)
                for index, record in valid_records.items()
            ]
            model_inputs.append(self.pipeline(build_pipeline_input(image, expressions)))
            pixels_by_index |= dict.fromkeys(valid_records, pixels_to_draw)
            if options.output_directory:
                source_ids |= request.compute_source_ids()
        if not model_inputs:
            return
        run_model = partial(self._run_model, model_inputs, options.heatmaps, text_cache)
        uses_cuda_graphs = isinstance(self.model, IRVG) and self.model.uses_cuda_graphs
        samples = _CUDA_GRAPH_THREAD.submit(run_model).result() if uses_cuda_graphs else run_model()
        for sample in samples:
            index = sample.result.index
            pixels, source_id = pixels_by_index[index], source_ids.get(index, '')
            yield index, build_result(sample, pixels, options, source_id)

    def _load_image(
        self, request: ImageRequest, options: InferenceOptions
    ) -> tuple[DecodedImage, np.ndarray]:
        """Return the possibly downscaled image, and its full-size pixels if they are drawn on."""
        image = request.load_image(self.model.data_preprocessor.decode_side)
        needs_full_size = options.needs_visualization and image.width != image.pixels.shape[1]
        return image, (request.load_image() if needs_full_size else image).pixels

    @torch.inference_mode()
    def _run_model(
        self, inputs: list[dict[str, Any]], with_heatmaps: bool, text_cache: TextFeatureCache | None
    ) -> list[DetDataSample]:
        device_type = self.model.data_preprocessor.device.type
        with (
            torch.autocast(device_type, get_amp_dtype(device_type)) if self.amp else nullcontext(),
            use_single_torch_thread() if self.is_exported else nullcontext(),
        ):
            data = self.model.data_preprocessor(pseudo_collate(inputs))
            batch, samples = data['inputs'], data['data_samples']
            if isinstance(self.model, ExportedModel):
                return ExportedModel.predict(self.model, batch, samples, self._image_cache)
            return self.model.predict(batch, samples, with_heatmaps, self._image_cache, text_cache)

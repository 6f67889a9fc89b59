"""Runs an ONNX export behind the prediction interface of `IRVG`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.dataset import Compose
from tokenizers import Tokenizer
from torch import Tensor

from irvg_mm.checkpoint.spec import open_restricted_builder
from irvg_mm.deployment.manifest import (
    EXPRESSION_GRAPH_FILE,
    IMAGE_GRAPH_FILE,
    MANIFEST_FILE,
    read_graph,
    read_manifest,
)
from irvg_mm.deployment.runtimes import RUNTIMES, select_runtime
from irvg_mm.errors import InputError
from irvg_mm.models.data_preprocessors.data_preprocessor import GroundingDataPreprocessor
from irvg_mm.models.detectors.postprocess import predict_expressions
from irvg_mm.models.utils.feature_cache import LRUImageFeatureCache
from irvg_mm.structures import Batch, PredictionTensors, TextBatch, VisualMap


class ExportedModel:
    """A model loaded from an export, with pre- and post-processing in PyTorch on the CPU.

    Args:
        directory: The output of `irvg export`. It may be untrusted: loading it runs no code.
        device: The device for the graphs: 'cpu' (the default) or 'cuda:N'.
        runtime: 'onnxruntime' or 'openvino'. Defaults to OpenVINO on a CPU, if it is installed.
    """

    def __init__(
        self, directory: str | Path, device: str | None = None, runtime: str | None = None
    ) -> None:
        self.runtime, gpu_index = select_runtime(runtime, device)
        directory = Path(directory).expanduser()
        manifest = read_manifest(directory)
        self.presence_threshold: float = manifest['presence_threshold']
        self.judges_presence: bool = manifest['judges_presence']
        self.data_preprocessor, self.pipeline = _build_preprocessing(manifest, directory)
        expression_path = directory / EXPRESSION_GRAPH_FILE
        self.image_session, self.expression_session = (
            RUNTIMES[self.runtime](read_graph(path, manifest), path, gpu_index)
            for path in (directory / IMAGE_GRAPH_FILE, expression_path)
        )
        self._output_names = self.expression_session.output_names
        if not {'boxes', 'scores'} <= set(self._output_names) <= set(PredictionTensors._fields):
            raise InputError(f'{expression_path}: unexpected output names {self._output_names}')

    def extract_image_features(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        """Run the image graph on normalized `pixels` (B, 3, H, W) with unpadded `sizes` (B, 2)."""
        return VisualMap.from_tensors(self.image_session(pixels, sizes))

    def predict_tensors(
        self, visual_map: VisualMap, texts: TextBatch
    ) -> tuple[PredictionTensors, None]:
        """Run the expression graph on B images and N `texts`, as in `IRVG.predict_tensors`.

        The second result, the network's raw output, is not exported and therefore None.
        """
        inputs = *visual_map.to_tensors(), texts.tokens, texts.padding, texts.image_index
        outputs = zip(self._output_names, self.expression_session(*inputs), strict=True)
        return PredictionTensors(**dict(outputs)), None

    def predict(
        self, batch: Batch, samples: list[DetDataSample], image_cache: LRUImageFeatureCache
    ) -> list[DetDataSample]:
        """Return one sample per expression, with xyxy boxes in pixels of the original image."""
        visual_map = image_cache.get_features(batch, self.data_preprocessor.pad_images)
        predict_chunk = partial(self.predict_tensors, visual_map)
        threshold, tokenizer = self.presence_threshold, self.data_preprocessor.tokenizer
        return predict_expressions(predict_chunk, batch.texts, samples, threshold, tokenizer)


@contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Limit PyTorch to one thread for the pre- and post-processing of an export.

    Its worker threads spin for milliseconds after each operation, on cores that the runtime needs.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _build_preprocessing(
    manifest: dict[str, Any], directory: Path
) -> tuple[GroundingDataPreprocessor, Compose]:
    source = str(directory / MANIFEST_FILE)
    with open_restricted_builder(source) as build:
        tokenizer = Tokenizer.from_str(json.dumps(manifest['tokenizer']))
        preprocessor = build(MODELS, manifest['data_preprocessor'], tokenizer=tokenizer)
        pipeline = Compose([build(TRANSFORMS, transform) for transform in manifest['pipeline']])
    if not isinstance(preprocessor, GroundingDataPreprocessor):
        raise InputError(f'{source}: data_preprocessor must be a GroundingDataPreprocessor')
    return preprocessor, pipeline

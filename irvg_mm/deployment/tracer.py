"""Traces a model into two ONNX graphs: one that runs per image, and one per expression."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import copy
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.deployment.manifest import EXPRESSION_GRAPH_FILE, IMAGE_GRAPH_FILE
from irvg_mm.deployment.runtimes import walk_protobuf
from irvg_mm.errors import InputError
from irvg_mm.models.data_preprocessors.data_preprocessor import (
    GroundingDataPreprocessor,
    get_padded_size,
)
from irvg_mm.models.detectors.irvg import IRVG
from irvg_mm.structures import PaddedImages, TextBatch, VisualMap

OPSET_VERSION = 20

Size = tuple[int, int]  # (height, width)
# Maps each input name to an example tensor and the names of its dynamic axes.
_GraphInputs = dict[str, tuple[Tensor, dict[int, str]]]

_DEFAULT_MAX_TOKENS = 40
_MAX_REASON_CHARS = 300
_NOISE_GRID_SIZE = 8
_PADDING_INCREMENT = 9  # pixels per image of a batch
_MAX_PADDING = 31  # less than a bucket step, so that all images of a batch stay in one bucket
# torch.export treats a size of 1 as static and ties equal sizes, so the examples avoid both.
_EXAMPLE_IMAGE_COUNT = 2
_EXAMPLE_TEXT_LENGTHS = (7, 3, 4, 5, 6)


class RandomInputGenerator:
    """Generates a reproducible sequence of valid inputs for the model of `preprocessor`.

    Attributes:
        square_size: The largest padded image size.
        bucket_sizes: All sizes that the preprocessor pads images to.
        max_tokens: The length at which the tokenizer truncates.
    """

    def __init__(self, preprocessor: GroundingDataPreprocessor) -> None:
        self.preprocessor = preprocessor
        canvas, step = preprocessor.canvas, preprocessor.bucket_step
        self.square_size = canvas, canvas
        sizes = {get_padded_size(height, canvas, canvas, step) for height in range(1, canvas + 1)}
        self.bucket_sizes: list[Size] = sorted(sizes | {size[::-1] for size in sizes})
        truncation = preprocessor.tokenizer.truncation or {}
        self.max_tokens: int = truncation.get('max_length', _DEFAULT_MAX_TOKENS)
        self._generator = torch.Generator().manual_seed(0)

    def sample_images(self, image_count: int, size: Size) -> PaddedImages:
        """Return low-frequency noise images (B, 3, *size). Padding grows with the batch index."""
        noise_shape = image_count, 3, _NOISE_GRID_SIZE, _NOISE_GRID_SIZE
        noise = torch.rand(noise_shape, generator=self._generator)
        pixels = (255 * F.interpolate(noise, size, mode='bilinear')).to(torch.uint8)
        height, width = size
        images = []
        for index, image in enumerate(pixels):
            padding = min(index * _PADDING_INCREMENT, _MAX_PADDING, min(size) // 3)
            is_wide = height <= width  # only the shorter side is padded
            images.append(
                image[:, : height - padding] if is_wide else image[..., : width - padding]
            )
        padded = self.preprocessor.pad_images(images)
        assert isinstance(padded, PaddedImages)
        return padded._replace(pixels=padded.pixels.contiguous())

    def sample_texts(self, lengths: Sequence[int], image_count: int) -> TextBatch:
        """Return random tokens (N, L) with N `lengths`, assigned to `image_count` images."""
        tokenizer = self.preprocessor.tokenizer
        token_counts = torch.tensor(lengths).clamp(max=self.max_tokens)
        padding = torch.arange(int(token_counts.max())) >= token_counts[:, None]
        vocabulary_size = tokenizer.get_vocab_size(with_added_tokens=False)
        tokens = torch.randint(vocabulary_size, padding.shape, generator=self._generator)
        tokens[padding] = (tokenizer.padding or {}).get('pad_id', 0)
        return TextBatch(tokens, padding, torch.arange(len(lengths)).flip(0) % image_count)


class _ImageGraph(nn.Module):
    """The computation of `image.onnx`."""

    def __init__(self, model: IRVG) -> None:
        super().__init__()
        self.network = model.network

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self.network.extract_image_features(PaddedImages(*inputs)).to_tensors()


class _ExpressionGraph(nn.Module):
    """The computation of `expression.onnx`."""

    def __init__(self, model: IRVG) -> None:
        super().__init__()
        # torch.export cannot branch on a tensor's value, so a shallow copy of the model holds
        # this buffer as a Python float.
        self.model = copy(model)
        self.model._buffers = dict(model._buffers)
        del self.model._buffers['trained_on_absent']
        self.model.__dict__['trained_on_absent'] = float(model.trained_on_absent)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(self.compute_named_outputs(*inputs).values())

    def compute_named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        *image_outputs, tokens, padding, image_index = inputs
        texts = TextBatch(tokens, padding, image_index)
        outputs, _ = self.model.predict_tensors(VisualMap.from_tensors(image_outputs), texts)
        return {name: tensor for name, tensor in outputs._asdict().items() if tensor is not None}


def iter_image_output_names(model: IRVG) -> Iterator[str]:
    """Yield the ONNX names of `VisualMap.to_tensors()`. The iterator is infinite.

    Extra region features are numbered unless the image tower names them in `extra_feature_names`.
    """
    yield from ('features', 'positions', 'map_padding', 'extent', 'object_features', 'object_boxes')
    extra_names = model.towers['image'].extra_feature_names
    yield from (f'object_{name}' for name in extra_names)
    yield from (f'object_feature_{index}' for index in count(len(extra_names)))


@torch.no_grad()
def trace_model(model: IRVG, source: str) -> dict[str, bytes]:
    """Return the serialized ONNX graphs by file name. `source` names `model` in error messages."""
    generator = RandomInputGenerator(model.data_preprocessor)
    # With a square example, torch.export would constrain the height to equal the width.
    wide_sizes = [(height, width) for height, width in generator.bucket_sizes if height < width]
    example_size = max(wide_sizes, default=generator.square_size)
    pixels, sizes = generator.sample_images(_EXAMPLE_IMAGE_COUNT, example_size)
    texts = generator.sample_texts(_EXAMPLE_TEXT_LENGTHS, _EXAMPLE_IMAGE_COUNT)
    image_axes, token_axes = {0: 'images'}, {0: 'expressions', 1: 'length'}

    image_graph = _ImageGraph(model)
    image_inputs: _GraphInputs = {
        'pixels': (pixels, image_axes | ({2: 'height', 3: 'width'} if wide_sizes else {})),
        'sizes': (sizes, image_axes),
    }
    image_outputs = dict(
        zip(iter_image_output_names(model), image_graph(pixels, sizes), strict=False)
    )
    image_onnx = _export_graph(
        image_graph, image_inputs, list(image_outputs), f'{source}: the image graph'
    )

    expression_graph = _ExpressionGraph(model)
    expression_inputs: _GraphInputs = {
        **{name: (tensor.contiguous(), image_axes) for name, tensor in image_outputs.items()},
        'tokens': (texts.tokens, token_axes),
        'padding': (texts.padding, token_axes),
        'photo_index': (texts.image_index, {0: 'expressions'}),
    }
    examples = (example for example, _ in expression_inputs.values())
    output_names = list(expression_graph.compute_named_outputs(*examples))
    expression_onnx = _export_graph(
        expression_graph, expression_inputs, output_names, f'{source}: the expression graph'
    )
    return {IMAGE_GRAPH_FILE: image_onnx, EXPRESSION_GRAPH_FILE: expression_onnx}


def _export_graph(
    module: nn.Module, inputs: _GraphInputs, output_names: list[str], graph_name: str
) -> bytes:
    examples, dynamic_axes = zip(*inputs.values(), strict=True)
    try:
        with _suppress_exporter_output():
            program = torch.onnx.export(
                module.eval(),
                examples,
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=(dynamic_axes,),
                opset_version=OPSET_VERSION,
                dynamo=True,
                custom_translation_table={torch.ops.aten.log_sigmoid.default: _emit_log_sigmoid},
                verbose=False,
            )
        assert program is not None
        model_proto = program.model_proto
        # These fields contain stack traces, and therefore local file paths.
        for message in walk_protobuf(model_proto):
            for field in {'metadata_props', 'doc_string'} & {*message.DESCRIPTOR.fields_by_name}:
                message.ClearField(field)
        return model_proto.SerializeToString()
    except Exception as error:  # A custom module can raise any exception.
        raise InputError(f'{graph_name} cannot be exported: {_format_root_cause(error)}') from error


def _emit_log_sigmoid(logits: Any) -> Any:
    """Emit `-softplus(-logits)` instead of the exporter's `log(sigmoid(logits))`.

    ONNX Runtime's sigmoid is exactly 0 below -18, so the latter is -inf, or NaN once masked.
    """
    from onnxscript import opset18 as op

    return op.Neg(op.Softplus(op.Neg(logits)))


def _format_root_cause(error: BaseException) -> str:
    """Summarize the innermost exception, which the exporter wraps in long troubleshooting text."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_paragraph = ' '.join(str(error).strip().partition('\n\n')[0].split())
    location = ''
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if _is_model_frame(frame):
            location = f'in {frame.f_code.co_qualname}, line {line_number}: '
    return f'{location}{type(error).__name__}: {first_paragraph[:_MAX_REASON_CHARS]}'


def _is_model_frame(frame: FrameType) -> bool:
    is_exporter_frame = frame.f_globals.get('__name__', '').startswith(('torch.', __name__))
    return not is_exporter_frame and isinstance(frame.f_locals.get('self'), nn.Module)


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Silence the exporter's logs and warnings, and the partial graph that it prints on failure."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action='ignore'), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)

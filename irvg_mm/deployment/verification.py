"""Compares an export with its PyTorch model, on input sizes other than those it was traced with."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from irvg_mm.deployment.exported_model import ExportedModel
from irvg_mm.deployment.runtimes import SessionRunError
from irvg_mm.deployment.tracer import RandomInputGenerator, Size, iter_image_output_names
from irvg_mm.errors import InputError
from irvg_mm.models.detectors.irvg import IRVG
from irvg_mm.structures import PredictionTensors, Regions, VisualMap

# Rounding occasionally flips a near-tie between two candidates, so a mismatch is retried on new
# random inputs. An incorrect graph fails every attempt.
_MAX_ATTEMPTS = 4
# Relative to max(1, largest magnitude). Color fractions change when a sample moves by one pixel.
_TOLERANCES = dict.fromkeys(PredictionTensors._fields, 1e-3) | {'object_colours': 0.05}
_DEFAULT_TOLERANCE = 1e-2
_PER_CANDIDATE_FIELDS = ('other_boxes', 'other_scores', 'own_scores')

# Maps each output name to (expected, actual): the model's tensor and the export's.
_OutputPairs = dict[str, tuple[Tensor, Tensor]]


@torch.no_grad()
def check_export(model: IRVG, exported: ExportedModel, source: str) -> None:
    """Raise `InputError`, naming `source`, unless the outputs of `exported` match `model`'s.

    The expression graph gets the model's image features, so each graph is tested in isolation.
    """
    generator = RandomInputGenerator(model.data_preprocessor)

    def run_image_graph(image_count: int, size: Size) -> _OutputPairs:
        images = generator.sample_images(image_count, size)
        expected = model.network.extract_image_features(images)
        actual = exported.extract_image_features(*images)
        if expected.regions and actual.regions:
            actual = actual._replace(regions=_align_regions(expected.regions, actual.regions))
        pairs = zip(expected.to_tensors(), actual.to_tensors(), strict=True)
        return dict(zip(iter_image_output_names(model), pairs, strict=False))

    def run_expression_graph(visual_map: VisualMap, lengths: Sequence[int]) -> _OutputPairs:
        texts = generator.sample_texts(lengths, len(visual_map.features))
        expected, _ = model.predict_tensors(visual_map, texts)
        actual, _ = exported.predict_tensors(visual_map, texts)
        actual = _align_candidates(expected, actual)
        return {
            name: (expected_tensor, actual_tensor)
            for name, expected_tensor, actual_tensor in zip(
                expected._fields, expected, actual, strict=True
            )
            if expected_tensor is not None and actual_tensor is not None
        }

    square_images = generator.sample_images(3, generator.square_size)
    batch_map = model.network.extract_image_features(square_images)
    single_map = batch_map.select(torch.tensor([2]))  # the image with the most padding
    mixed_lengths = [2, generator.max_tokens, 3, 11]
    cases: dict[str, Callable[[], _OutputPairs]] = {
        f'a {width}x{height} image': partial(run_image_graph, 1, (height, width))
        for height, width in generator.bucket_sizes
    }
    cases |= {
        '3 images': partial(run_image_graph, 3, generator.bucket_sizes[0]),
        '1 expression of 1 token': partial(run_expression_graph, single_map, [1]),
        '1 expression of 4 tokens': partial(run_expression_graph, single_map, [4]),
        '4 expressions on 3 images': partial(run_expression_graph, batch_map, mixed_lengths),
    }
    for case_name, run_case in cases.items():
        try:
            for _ in range(_MAX_ATTEMPTS):
                if not (mismatch := _find_mismatch(run_case())):
                    break
        except SessionRunError as error:
            mismatch = error.reason
        if mismatch:
            raise InputError(
                f'{source}: in {exported.runtime}, the export does not match the model on '
                f'{case_name}: {mismatch}'
            )


def _align_regions(expected: Regions, actual: Regions) -> Regions:
    """Reorder `actual` to match `expected`; regions with near-equal scores may be swapped."""
    expected_tensors = [expected.features, expected.boxes]
    actual_tensors = [actual.features, actual.boxes]
    if not _have_same_shapes(expected_tensors, actual_tensors):
        return actual
    index = _match_nearest(expected_tensors, actual_tensors)
    region_shape = actual.boxes.shape[:2]
    extra_features = tuple(
        tensor[index] if tensor.shape[:2] == region_shape else tensor
        for tensor in actual.extra_features
    )
    return Regions(actual.features[index], actual.boxes[index], extra_features)


def _align_candidates(expected: PredictionTensors, actual: PredictionTensors) -> PredictionTensors:
    """Reorder the candidates of `actual` to match `expected`; post-processing sorts them anyway."""
    names = [name for name in _PER_CANDIDATE_FIELDS if getattr(expected, name) is not None]
    expected_tensors = [getattr(expected, name) for name in names]
    actual_tensors = [getattr(actual, name) for name in names]
    if not names or not _have_same_shapes(expected_tensors, actual_tensors):
        return actual
    index = _match_nearest(expected_tensors, actual_tensors)
    return actual._replace(**{name: getattr(actual, name)[index] for name in names})


def _have_same_shapes(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    return [tensor.shape for tensor in expected] == [tensor.shape for tensor in actual]


def _match_nearest(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the index of each expected item's L1-nearest actual item. Tensors are (B, K, ...)."""
    expected_rows, actual_rows = (
        torch.cat([torch.atleast_3d(tensor).double() for tensor in tensors], dim=2)
        for tensors in (expected, actual)
    )
    batch_index = torch.arange(len(expected_rows))[:, None]
    return batch_index, torch.cdist(expected_rows, actual_rows, p=1).argmin(dim=2)


def _find_mismatch(pairs: _OutputPairs) -> str | None:
    for name, (expected, actual) in pairs.items():
        if expected.shape != actual.shape:
            return f'{name} have shape {[*actual.shape]}, expected {[*expected.shape]}'
        if not expected.isfinite().all():
            return f"the PyTorch model's {name} are not finite"
        scale = expected.double().abs().max().clamp(min=1)
        max_error = (expected.double() - actual.double()).abs().max()
        if not max_error <= _TOLERANCES.get(name, _DEFAULT_TOLERANCE) * scale:  # true for NaN
            return f'{name} differ by {max_error:.2g}'
    return None

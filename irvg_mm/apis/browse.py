"""Visualizes the samples of a data loader."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope
from PIL import Image

from irvg_mm.apis.config import convert_config_errors, iter_config_inputs
from irvg_mm.checkpoint.spec import SkipParameterInit
from irvg_mm.datasets import EpochSampler, Expression
from irvg_mm.engine.runner.dataloader import build_split_dataloader
from irvg_mm.models.data_preprocessors.data_preprocessor import get_padded_size
from irvg_mm.utils.fileio import validate_output_paths
from irvg_mm.visualization import draw_prediction
from irvg_mm.visualization.drawing import get_visualization_output, save_visualization

_MIN_VISUALIZATION_SIZE = 384


def browse_dataset(
    config: Config, output_directory: Path, *, split: str, count: int, epoch: int = 1
) -> list[Path]:
    """Draw augmented and padded samples as the model receives them, and return the files' paths.

    Args:
        config: Defines the data loader and the model's input size.
        output_directory: Where to write one JPEG per expression.
        split: 'train', 'val' or 'test'.
        count: How many expressions to draw, in the order of a single-process run.
        epoch: The one-based epoch whose shuffling and augmentation are used.
    """
    with DefaultScope.overwrite_default_scope('mmdet'), convert_config_errors(config):
        samples = list(islice(_iter_samples(config, split, epoch), count))
        with SkipParameterInit():
            input_size = MODELS.build(config.model.image_encoder).input_size
    overwrite = config.get('overwrite', False)
    outputs = (
        get_visualization_output(output_directory, number, expression.record)
        for number, (_, expression) in enumerate(samples, 1)
    )
    validate_output_paths(outputs, iter_config_inputs(config, split), overwrite)
    paths = []
    for number, (image, expression) in enumerate(samples, 1):
        visualization = _draw_sample(image, expression, config.model.data_preprocessor, input_size)
        record = expression.record
        paths.append(
            save_visualization(output_directory, number, record, visualization, overwrite=overwrite)
        )
    return paths


def _iter_samples(
    config: Config, split: str, epoch: int
) -> Iterator[tuple[np.ndarray, Expression]]:
    loader = build_split_dataloader(config, split)
    cast(EpochSampler, loader.sampler).set_epoch(epoch - 1)
    for batch in loader:
        for image, sample in zip(batch['inputs'], batch['data_samples'], strict=True):
            for expression in sample.expressions:
                yield image.permute(1, 2, 0).numpy(), expression


def _draw_sample(
    image: np.ndarray, expression: Expression, preprocessor_cfg: dict, input_size: int | None
) -> Image.Image:
    """Pad the (H, W, 3) BGR `image` as the model does, and draw the targets of `expression`."""
    if input_size:
        image = np.asarray(Image.fromarray(image).resize((input_size, input_size)))
    height, width = image.shape[:2]
    canvas = input_size or preprocessor_cfg['canvas']
    bucket_step = None if input_size else preprocessor_cfg.get('bucket_step')
    padded_height, padded_width = get_padded_size(height, width, canvas, bucket_step)
    image = np.pad(image, [(0, padded_height - height), (0, padded_width - width), (0, 0)])
    boxes = [
        (x1 * width, y1 * height, x2 * width, y2 * height) for x1, y1, x2, y2 in expression.boxes
    ]
    record = expression.record
    notes = [f'masked: {variant}' for variant in expression.masked_texts]
    if expression.text != record.text:
        notes.append(f'before the flip: {record.text}')
    if record.kind:
        source_text = record.extra.get('source_text')
        notes.append(
            f'false alarm ({record.kind})' + (f', from: {source_text}' if source_text else '')
        )
    return draw_prediction(
        image, text=expression.text, gt_boxes=boxes, notes=notes, min_size=_MIN_VISUALIZATION_SIZE
    )

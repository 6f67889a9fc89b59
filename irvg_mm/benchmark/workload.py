"""The benchmark's inputs: images, expressions, and full-size models with random weights."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, override

import cv2
import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch import Tensor

from irvg_mm.apis.config import load_config
from irvg_mm.apis.model_zoo import load_model_with_spec
from irvg_mm.benchmark.timer import run_in_subprocesses
from irvg_mm.deployment.manifest import is_export, write_export
from irvg_mm.deployment.tracer import trace_model
from irvg_mm.errors import InputError
from irvg_mm.language.lexicon import DIRECTIONS
from irvg_mm.models import IRVG, GroundingDataPreprocessor
from irvg_mm.records import Record, photo_path, read_records, write_records
from irvg_mm.records.photos import read_photo
from irvg_mm.structures import PaddedImages

MODEL_CONFIGS = {
    'IR-VG': 'irvg_mm::irvg/irvg_r101_bert_1xb16-90e_refcoco.py',
    'IR-VG+': 'irvg_mm::irvg_plus/irvg-plus_r101_bert_1xb8-90e_refcoco.py',
}
TEXTS_PER_IMAGE = 7  # As in RefCOCO.

_IMAGE_COUNT = 32  # More than the inferencer caches, so that cycling never hits the cache.
_SYMLINK_COUNT = 512  # Enough that an epoch on a GPU does not end immediately.
_MAX_INPUT_RECORDS = 10_000
_GPU_WORKER_COUNT = 8
_MID_GRAY = 128.0
# (width, height). A single shape would overstate the gain of aspect ratio bucketing.
_IMAGE_SIZES = ((640, 480), (480, 640), (640, 640), (640, 427), *[(640, 480)] * 3, (427, 640))
# (cell size, amplitude) of each noise layer, chosen to give JPEG files as large as COCO's.
_NOISE_OCTAVES = ((80, 50), (16, 25), (4, 15), (1, 10))
_NOUNS = ('man', 'woman', 'dog', 'chair', 'car', 'bowl', 'horse', 'umbrella')
_COLORS = ('red', 'blue', 'white', 'black', 'green')
# 2 to 9 words, mostly short.
_TEMPLATES = (
    *('{position} {noun}', '{color} {noun}', '{noun} on {position}', '{noun} in {color}') * 2,
    *('the {color} {noun}', '{noun} on the {position}', '{color} {noun} at the {position}'),
    *('the {noun} with a {color} {anchor}', 'a {noun} that stands behind the {anchor}'),
    'the {color} {noun} next to the very small {anchor}',
)
# The remaining defaults of transformers are those of BERT-base.
_BERT_BASE = {'model_type': 'bert', 'vocab_size': 30522}
_BASELINE_OVERRIDES = {
    'model.type': 'BaselineIRVG',
    'train_dataloader.dataset.texts_per_photo': 1,
    'test_dataloader.dataset.texts_per_photo': 1,
    'env_cfg.keep_freed_memory': False,
    'optim_wrapper.optimizer.fused': None,
    'optim_wrapper.clip_grad.foreach': None,
}


@MODELS.register_module()
class BaselinePreprocessor(GroundingDataPreprocessor):
    """Pads images and texts to their maximum sizes, in PyTorch's default memory format."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.bucket_step = self.decode_side = None
        tokenizer: Any = self.tokenizer
        max_length = tokenizer.truncation['max_length']
        tokenizer.enable_padding(pad_id=tokenizer.padding['pad_id'], length=max_length)

    @override
    def _pad_bucket(self, size: tuple[int, int], images: Sequence[Tensor]) -> PaddedImages:
        pixels, sizes = super()._pad_bucket(size, images)
        return PaddedImages(pixels.contiguous(), sizes)


@MODELS.register_module()
class BaselineIRVG(IRVG):
    """`IRVG` with the same weights, which computes on all padding. Takes `IRVG`'s options."""

    def __init__(self, **options: Any) -> None:
        preprocessor = {**options['data_preprocessor'], 'type': 'BaselinePreprocessor'}
        options['data_preprocessor'] = preprocessor
        super().__init__(**options)
        for module in self.modules():
            if hasattr(module, 'computes_unpadded_only'):
                module.computes_unpadded_only = False


@dataclass(frozen=True)
class Workload:
    """The data that every variant processes.

    Attributes:
        image_paths: The distinct images.
        texts: `TEXTS_PER_IMAGE` expressions for each image.
        records_path: A records file that refers to each image through many symlinks. Its directory
            also holds the model files.
    """

    image_paths: list[Path]
    texts: list[list[str]]
    records_path: Path


class ModelFiles(NamedTuple):
    """The paths of one model's generated files."""

    config: Path
    baseline_config: Path
    weights: Path
    export: Path


def create_workload(
    directory: Path, input_path: str | Path | None = None, image_root: str | Path | None = None
) -> Workload:
    """Write a workload to `directory`, from the records at `input_path` or synthetic data."""
    if input_path is None:
        paths = [_write_noise_image(directory, seed) for seed in range(_IMAGE_COUNT)]
        text_pool = cycle(map(_generate_text, range(_IMAGE_COUNT * TEXTS_PER_IMAGE)))
    else:
        sources = list(islice(read_records(input_path, require_boxes=False), _MAX_INPUT_RECORDS))
        all_paths = dict.fromkeys(photo_path(record, image_root).absolute() for record in sources)
        paths, text_pool = list(all_paths)[:_IMAGE_COUNT], cycle(record.text for record in sources)
        if len(paths) < _IMAGE_COUNT:
            raise InputError(
                f'{input_path}: the first records have {len(paths)} images, expected {_IMAGE_COUNT}'
            )
    texts = [list(islice(text_pool, TEXTS_PER_IMAGE)) for _ in paths]
    sizes = [read_photo(path).shape[:2] for path in paths]
    samples = cycle(zip(paths, sizes, texts, strict=True))
    records = []
    for index, (path, (height, width), image_texts) in enumerate(islice(samples, _SYMLINK_COUNT)):
        symlink = directory / f'link-{index}{path.suffix}'
        symlink.symlink_to(path)
        box = (width / 4, height / 4, width / 2, height / 2)
        records += [Record(symlink.name, text, (box,), width, height) for text in image_texts]
    write_records(directory / 'records.jsonl', records)
    return Workload(paths, texts, directory / 'records.jsonl')


def get_model_files(workload: Workload, name: str) -> ModelFiles:
    """Return the paths for the model `name`, whether or not they exist."""
    suffixes = '.py', '-baseline.py', '.pth', '-export'
    return ModelFiles(*(workload.records_path.with_name(name + suffix) for suffix in suffixes))


def prepare_models(workload: Workload, export: bool = False) -> dict[str, ModelFiles]:
    """Write the missing files of all `MODEL_CONFIGS`, including ONNX files if `export`."""
    models = {name: get_model_files(workload, name) for name in MODEL_CONFIGS}
    run_in_subprocesses(
        partial(write_model_files, MODEL_CONFIGS[name], build_overrides(workload, files), files)
        for name, files in models.items()
        if not files.weights.exists()
    )
    run_in_subprocesses(
        partial(write_unverified_export, files.export, files.config, files.weights)
        for files in models.values()
        if export and not is_export(files.export)
    )
    return models


def build_overrides(workload: Workload, files: ModelFiles) -> dict[str, object]:
    """Return the config overrides that run a model on `workload` without any download."""
    dataset_cfg = {'ann_file': str(workload.records_path), 'data_root': '', 'image_root': None}
    # On a CPU, workers would decode during other variants' rounds, outside the timed interval.
    num_workers = _GPU_WORKER_COUNT if torch.cuda.is_available() else 0
    loader_cfg = {'num_workers': num_workers, 'persistent_workers': True, 'prefetch_factor': 1}
    words = {word for texts in workload.texts for text in texts for word in text.lower().split()}
    return {
        'model.image_encoder.pretrained': None,
        'model.text_encoder': {
            'pretrained': None,
            'architecture': _BERT_BASE,
            'tokenizer': sorted(words),
        },
        'train_dataloader': loader_cfg | {'dataset': dataset_cfg | {'false_alarms': None}},
        'test_dataloader': loader_cfg | {'dataset': dataset_cfg},
        **dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator')),
        'custom_hooks': [],  # The towers are unfrozen, as after the first ten epochs.
        'default_hooks.checkpoint': None,
        'load_from': str(files.weights),
        'work_dir': str(files.weights.parent / 'work'),
        'log_level': 'ERROR',
    }


def write_model_files(config_name: str, overrides: dict[str, object], files: ModelFiles) -> None:
    """Write the config `config_name` with `overrides`, its baseline variant and random weights."""
    config = load_config(config_name, overrides)
    config.dump(files.config)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        torch.save(MODELS.build(config.model).state_dict(), files.weights)
    config.merge_from_dict(_BASELINE_OVERRIDES)
    config.dump(files.baseline_config)


def write_unverified_export(directory: Path, *model_source: str | Path) -> None:
    """Export a model to `directory`, skipping the slow output comparison of `irvg export`."""
    (model, _), spec = load_model_with_spec(*model_source)
    directory.mkdir(exist_ok=True)
    write_export(directory, model, spec, trace_model(model, directory.name))


def _write_noise_image(directory: Path, seed: int) -> Path:
    rng, (width, height) = np.random.default_rng(seed), _IMAGE_SIZES[seed % len(_IMAGE_SIZES)]
    pixels = np.full((height, width, 3), _MID_GRAY)
    for cell_size, amplitude in _NOISE_OCTAVES:
        noise = rng.standard_normal((height // cell_size, width // cell_size, 3))
        pixels += amplitude * cv2.resize(noise, (width, height))
    path = directory / f'{seed}.jpg'
    cv2.imwrite(str(path), pixels.clip(0, 255).astype(np.uint8))
    return path


def _generate_text(seed: int) -> str:
    rng = random.Random(seed)
    noun, anchor = rng.sample(_NOUNS, 2)
    color, position = rng.choice(_COLORS), rng.choice(DIRECTIONS)
    return rng.choice(_TEMPLATES).format(noun=noun, anchor=anchor, color=color, position=position)

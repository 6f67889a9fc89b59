"""Builds data loaders that leave the global RNG untouched and whose workers survive signals."""

from functools import cache, partial
from inspect import getfullargspec
from typing import Any, NamedTuple, Self

import torch
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from irvg_mm.compat import log_warning
from irvg_mm.datasets import GroundingDataset, ResizeLongSide
from irvg_mm.engine.signals import init_worker
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.data_preprocessors.data_preprocessor import get_decode_size

_WORKER_OPTIONS = ('persistent_workers', 'prefetch_factor')


class ModelInputSpec(NamedTuple):
    """The properties of a model that its datasets depend on.

    Attributes:
        decode_size: The minimum long side at which images are decoded; None means full size.
        is_multi_target: Whether the model predicts more than one box per expression.
        input_size: The side of the square to which the image tower resizes its input, if any.
    """

    decode_size: int | None
    is_multi_target: bool
    input_size: int | None = None

    @classmethod
    def from_model(cls, model: IRVG) -> Self:
        """Read the properties from `model`."""
        preprocessor = model.data_preprocessor
        return cls(preprocessor.decode_side, model.several_targets, preprocessor.stretch_to)


def build_dataloader(
    loader_cfg: DataLoader | dict[str, Any], input_spec: ModelInputSpec, *args: Any, **kwargs: Any
) -> DataLoader:
    """Build `loader_cfg` for `input_spec`. Other arguments go to `Runner.build_dataloader`."""
    if not isinstance(loader_cfg, dict):
        return loader_cfg
    if loader_cfg.get('batch_size', 1) < 1:
        raise InputError(f'batch_size must be at least 1, got {loader_cfg["batch_size"]}')
    if not loader_cfg.get('num_workers'):
        loader_cfg = {key: value for key, value in loader_cfg.items() if key not in _WORKER_OPTIONS}
    if isinstance(dataset_cfg := loader_cfg.get('dataset'), dict):
        if {'dataset', 'datasets'} & dataset_cfg.keys():
            raise InputError(
                f'dataset wrappers such as {dataset_cfg.get("type")} are unsupported, because '
                'indices include the epoch; list the files in ann_file, repeating any to oversample'
            )
        if not input_spec.is_multi_target and _accepts_grounding_options(dataset_cfg.get('type')):
            loader_cfg = {**loader_cfg, 'dataset': {'skip_several_targets': True, **dataset_cfg}}
    loader = Runner.build_dataloader(loader_cfg, *args, **kwargs)
    loader.dataset.decode_side = input_spec.decode_size
    tower_size = input_spec.input_size or 0
    for transform in getattr(getattr(loader.dataset, 'pipeline', None), 'transforms', ()):
        if isinstance(transform, ResizeLongSide) and max(transform.sizes) < tower_size:
            _warn_upsampling_once(max(transform.sizes), tower_size)
    # Each new iterator draws a seed, which must not advance the generator that dropout uses.
    loader.generator = loader.generator or torch.Generator()
    loader.worker_init_fn = partial(init_worker, loader.worker_init_fn)
    return loader


def build_split_dataloader(config: Config, split: str) -> DataLoader:
    """Build the `split` loader of `config` without workers and without building the model."""
    if not (loader_cfg := config.get(f'{split}_dataloader')):
        raise InputError(f'{config.filename}: there is no {split}_dataloader')
    preprocessor_cfg = config.model.data_preprocessor
    decode_size = get_decode_size(preprocessor_cfg.canvas, preprocessor_cfg.get('decode_side'))
    input_spec = ModelInputSpec(decode_size, config.model.decoder.get('several_targets', False))
    seed = config.get('randomness', {}).get('seed')
    return build_dataloader({**loader_cfg, 'num_workers': 0}, input_spec, seed=seed)


@cache
def _warn_upsampling_once(pipeline_size: int, tower_size: int) -> None:
    log_warning(
        f'the image tower has input size {tower_size}, but ResizeLongSide outputs at most '
        f'{pipeline_size}, so images are upsampled; increase its size in each dataset.pipeline '
        'and model.data_preprocessor.canvas, or decrease model.image_encoder.size'
    )


def _accepts_grounding_options(dataset_type: str | type | None) -> bool:
    """Return whether `dataset_type` accepts all keyword arguments of `GroundingDataset`."""
    dataset_class = DATASETS.get(dataset_type) if isinstance(dataset_type, str) else dataset_type
    if not (isinstance(dataset_class, type) and issubclass(dataset_class, GroundingDataset)):
        return False
    inherits_constructor = dataset_class.__init__ is GroundingDataset.__init__
    return inherits_constructor or bool(getfullargspec(dataset_class).varkw)

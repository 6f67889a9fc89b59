"""Hooks that freeze the pretrained towers and cache their features."""

from collections.abc import Sequence
from pathlib import Path
from typing import override

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from irvg_mm.compat import has_loaded_checkpoint, remove_ddp_hooks
from irvg_mm.datasets import MaskReferences, PackGroundingInputs, ResizeLongSide, TextAwareFlip
from irvg_mm.engine.distributed import get_unwrapped_model
from irvg_mm.errors import InputError
from irvg_mm.models.utils.feature_cache import DiskImageFeatureCache, TextFeatureCache

_ROOT_MODULE = ''  # the submodule name of a whole tower
_CACHEABLE_TRANSFORMS = (ResizeLongSide, TextAwareFlip, MaskReferences, PackGroundingInputs)


@HOOKS.register_module()
class FreezeTowersHook(Hook):
    """Freezes the pretrained modules of towers, and keeps them in eval mode, for the first epochs.

    This is a hook because the optimizer omits any parameter that is frozen when it is built.

    Args:
        epochs: How many epochs to freeze for; None means the whole run.
        towers: A subset of 'image' and 'text'.
    """

    def __init__(self, *, epochs: int | None, towers: Sequence[str] = ('image', 'text')) -> None:
        if not set(towers) <= {'image', 'text'}:
            raise InputError(f"towers may contain only 'image' and 'text', got {towers!r}")
        self.epochs = epochs
        self.towers = tuple(towers)
        self._freezable_parameters: list[nn.Parameter] = []
        self._module_names: dict[str, tuple[str, ...]] = {}
        self._is_frozen = False

    @override
    def before_train(self, runner: Runner) -> None:
        for name in self.towers:
            tower = get_unwrapped_model(runner).towers[name]
            module_names = tower.pretrained_parts
            if not module_names and not _has_loaded_weights(runner, tower) and self.epochs != 0:
                raise InputError(
                    f'the {name} tower has random weights (pretrained=None) and would be frozen; '
                    'set pretrained, or remove it from the towers of FreezeTowersHook'
                )
            self._module_names[name] = module_names or (_ROOT_MODULE,)
            for module in map(tower.get_submodule, self._module_names[name]):
                trainable = (param for param in module.parameters() if param.requires_grad)
                self._freezable_parameters.extend(trainable)

    @override
    def before_train_epoch(self, runner: Runner) -> None:
        is_frozen = bool(self.towers) and (self.epochs is None or runner.epoch < self.epochs)
        if is_frozen == self._is_frozen:
            return
        self._is_frozen = is_frozen
        model = get_unwrapped_model(runner)
        # Only a fully frozen tower is deterministic, and therefore cacheable.
        model.frozen_towers = ()
        for name, module_names in self._module_names.items():
            frozen_names = module_names if is_frozen else ()
            model.towers[name].frozen_parts = tuple(filter(None, frozen_names))
            if _ROOT_MODULE in frozen_names:
                model.frozen_towers += (name,)
        for parameter in self._freezable_parameters:
            parameter.requires_grad_(not is_frozen)
        state = 'frozen' if is_frozen else 'training'
        runner.logger.info(f'towers {", ".join(self.towers)}: {state}')
        if is_model_wrapper(runner.model):
            # DDP reduces only the gradients of parameters that were trainable at its construction.
            remove_ddp_hooks(runner.model)
            runner.model = runner.wrap_model(runner.cfg.get('model_wrapper_cfg'), model)


@HOOKS.register_module()
class FeatureCacheHook(Hook):
    """Caches the outputs of frozen towers: once per text, per image and per flipped image.

    Args:
        folder: The cache directory, by default `feature_cache` in the work directory. Runs with
            the same image tower may share it.
    """

    priority = 'BELOW_NORMAL'  # after FreezeTowersHook

    def __init__(self, *, folder: str | None = None) -> None:
        self.cache_directory = folder
        self._cached_towers: tuple[str, ...] = ()

    @override
    def before_train_epoch(self, runner: Runner) -> None:
        model = get_unwrapped_model(runner)
        if model.towers['image'].frozen_parts:
            runner.logger.warning('image features are not cached: the tower is only partly frozen')
        if model.frozen_towers == self._cached_towers:
            return
        self.after_train(runner)  # removes the previous caches
        self._cached_towers = model.frozen_towers
        if 'text' in model.frozen_towers:
            model.text_cache = TextFeatureCache(model.towers['text'])
        if 'image' in model.frozen_towers:
            model.image_cache = self._create_image_cache(runner)

    @override
    def after_train(self, runner: Runner) -> None:
        model = get_unwrapped_model(runner)
        model.image_cache = model.text_cache = None
        self._cached_towers = ()

    def _create_image_cache(self, runner: Runner) -> DiskImageFeatureCache | None:
        for transform in runner.train_dataloader.dataset.pipeline.transforms:
            is_multi_scale = isinstance(transform, ResizeLongSide) and len(transform.sizes) > 1
            if is_multi_scale or not isinstance(transform, _CACHEABLE_TRANSFORMS):
                name = type(transform).__name__
                runner.logger.warning(
                    f'image features are not cached: {name} is a random transform'
                )
                return None
        model = get_unwrapped_model(runner)
        preprocessor = model.data_preprocessor
        tower_options = dict(runner.cfg.model.image_encoder)
        tower_options.pop('pretrained', None)
        if preprocessor.bucket_step:
            tower_options['bucket_step'] = preprocessor.bucket_step
        normalization = preprocessor.mean.tolist(), preprocessor.std.tolist()
        cache_key = repr([tower_options, preprocessor.canvas, *normalization])
        default_directory = Path(runner.work_dir, 'feature_cache')
        directory = Path(self.cache_directory or default_directory).expanduser()
        runner.logger.info(f'caching features in {directory}; steps are slow until it is filled')
        return DiskImageFeatureCache(model.training_tower, directory, cache_key)


def _has_loaded_weights(runner: Runner, tower: nn.Module) -> bool:
    """Return whether all parameters of `tower` came from a checkpoint."""
    if not hasattr(runner, 'loaded_keys'):  # MMEngine's `Runner` does not record the keys
        return has_loaded_checkpoint(runner)
    parameter_ids = {id(parameter) for parameter in tower.parameters()}
    tensors = get_unwrapped_model(runner).state_dict(keep_vars=True)
    return all(key in runner.loaded_keys for key in tensors if id(tensors[key]) in parameter_ids)

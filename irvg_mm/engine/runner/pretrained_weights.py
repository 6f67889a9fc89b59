"""Initializes a model from a checkpoint that may match its config only in part."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from irvg_mm.checkpoint.registry import get_registered_class
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.tower import Tower
from irvg_mm.models.utils.weights import describe_state_mismatch

TOWER_KEYS = ('image_encoder', 'text_encoder')
_MAX_MISSING_FRACTION = 0.5


def merge_saved_tower_options(
    model_cfg: Mapping[str, Any], meta: Mapping[str, Any], *, is_finetuning: bool
) -> dict[str, Any]:
    """Complete the towers of `model_cfg` from a checkpoint, so that they need no download.

    Args:
        model_cfg: The config of the model.
        meta: The checkpoint's metadata, with tower options such as the tokenizer.
        is_finetuning: If true, a tower whose `pretrained` differs from the checkpoint's is a
            replacement, and is left unchanged.
    """
    saved_model_cfg = (meta.get('spec') or {}).get('model', {})
    merged_cfg = dict(model_cfg)
    for key in filter(model_cfg.get, TOWER_KEYS):
        tower_class, saved_cfg = get_registered_class(model_cfg[key]), saved_model_cfg.get(key, {})
        has_same_class = tower_class is get_registered_class(saved_cfg)
        if has_same_class and tower_class and issubclass(tower_class, Tower):
            merged_cfg[key] = _merge_tower_cfg(
                tower_class, model_cfg[key], saved_cfg, is_finetuning
            )
    return merged_cfg


def _merge_tower_cfg(
    tower_class: type[Tower],
    tower_cfg: Mapping[str, Any],
    saved_cfg: Mapping[str, Any],
    is_finetuning: bool,
) -> Mapping[str, Any]:
    for key, inner_class in tower_class.inner_towers.items():
        if tower_cfg.get(key) and saved_cfg.get(key):
            inner_cfg = _merge_tower_cfg(inner_class, tower_cfg[key], saved_cfg[key], is_finetuning)
            tower_cfg = {**tower_cfg, key: inner_cfg}
    option_names = tower_class.stored_options
    pretrained = str(tower_cfg.get('pretrained'))
    # A published file stores only the last component of a path.
    has_same_source = saved_cfg.get('pretrained') in (pretrained, Path(pretrained).name)
    is_overridden = any(tower_cfg.get(name) is not None for name in option_names)
    if is_overridden or (is_finetuning and not has_same_source):
        return tower_cfg
    return {**tower_cfg, **{name: saved_cfg[name] for name in option_names if saved_cfg.get(name)}}


def drop_replaced_towers(
    checkpoint: dict[str, Any], model_cfg: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `checkpoint` without its references to hub towers that `model_cfg` replaces."""
    meta = checkpoint['meta']
    if not isinstance(omitted_towers := meta.get('omitted_towers'), dict):
        return checkpoint

    def has_same_class(tower_path: str) -> bool:
        key = f'{str(tower_path).partition(".")[0]}_encoder'
        saved_cfg = meta['spec'].get('model', {}).get(key, {})
        return get_registered_class(model_cfg.get(key, {})) is get_registered_class(saved_cfg)

    references = {path: entry for path, entry in omitted_towers.items() if has_same_class(path)}
    return checkpoint | {'meta': meta | {'omitted_towers': references}}


def select_compatible_weights(
    model: nn.Module, state_dict: Mapping[str, Tensor], source: str, allow_partial_load: bool
) -> dict[str, Tensor]:
    """Return the tensors of `state_dict`, from the file `source`, that fit `model`.

    Raises:
        InputError: If none fits or, unless `allow_partial_load`, if more than half of the
            trainable tensors outside the towers are missing.
    """
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    # `trained_on_absent` describes the training data, so the new run sets it again.
    compatible_weights = {
        name: tensor
        for name, tensor in state_dict.items()
        if tensor.shape == shapes.get(name) and name != 'trained_on_absent'
    }
    if not compatible_weights:
        raise InputError(f'{source}: none of its weights fit the model of the config')
    trainable_names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not any(f'.{key}.' in name for key in TOWER_KEYS)
    ]
    missing_names = [name for name in trainable_names if name not in compatible_weights]
    if len(missing_names) > _MAX_MISSING_FRACTION * len(trainable_names) and not allow_partial_load:
        loaded_count = len(trainable_names) - len(missing_names)
        raise InputError(
            f'load_from: {source} provides only {loaded_count} of the {len(trainable_names)} '
            f'trainable tensors outside the towers ({missing_names[0]} is missing), so '
            "its architecture differs from the config's; a copy of the old fine-tuning template "
            "needs load_from='starter-coco'. To load it anyway, set allow_partial_load=True"
        )
    return compatible_weights


def preload_towers(model: IRVG, state_dict: Mapping[str, Tensor]) -> None:
    """Load the pretrained towers of `model` that are complete in `state_dict`.

    They get MMEngine's `is_init` flag, so `model.init_weights` does not download them. They must be
    loaded first, because other modules are initialized from their outputs.
    """
    towers = list(model.towers.values())
    for prefix, module in model.named_modules():
        if module in towers and module.pretrained_parts:
            tower_state = module.state_dict()
            full_names = {key: f'{prefix}.{key}' for key in tower_state}
            weights = {
                key: state_dict[name] for key, name in full_names.items() if name in state_dict
            }
            if not describe_state_mismatch(tower_state, weights):
                module.load_state_dict(weights)
                module.is_init = True

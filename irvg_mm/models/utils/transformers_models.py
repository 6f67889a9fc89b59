"""Building and loading the transformers model inside a tower.

State dict keys are translated to canonical ones, which do not depend on the transformers version.
"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from irvg_mm.models.utils.tower import Tower
from irvg_mm.models.utils.weights import (
    StateDict,
    load_pretrained_state,
    locate_weights,
    read_state_dict,
    translate_hub_errors,
)

if TYPE_CHECKING:  # transformers is slow to import, so functions import it on first use
    from transformers import PretrainedConfig, PreTrainedModel

# transformers class names by `model_type`. Any other text model is treated like BERT.
VISION_MODELS = {
    'clip_vision_model': 'CLIPVisionModel',
    'dinov2': 'Dinov2Model',
    'dinov2_with_registers': 'Dinov2WithRegistersModel',
    'owlv2_vision_model': 'Owlv2VisionModel',
    'owlvit_vision_model': 'OwlViTVisionModel',
    'siglip_vision_model': 'SiglipVisionModel',
    'vit': 'ViTModel',
}
CONTRASTIVE_TEXT_MODELS = {
    'clip_text_model': 'CLIPTextModel',
    'owlv2_text_model': 'Owlv2TextModel',
    'owlvit_text_model': 'OwlViTTextModel',
    'siglip_text_model': 'SiglipTextModel',
    'siglip2_text_model': 'Siglip2TextModel',
}
_CLASS_NAMES = VISION_MODELS | CONTRASTIVE_TEXT_MODELS

# From the keys of hub files, which some transformers versions also use, to canonical keys.
_ATTENTION_RENAMES = (
    (r'attention\.attention\.([qkv])(uery|ey|alue)\.', r'attention.\1_proj.'),
    (r'attention\.output\.dense\.', 'attention.o_proj.'),
)
_DINOV2_RENAMES = (*_ATTENTION_RENAMES, (r'mlp\.weights_out\.', 'mlp.down_proj.'))
_KEY_RENAMES = {
    'dinov2': _DINOV2_RENAMES,
    'dinov2_with_registers': _DINOV2_RENAMES,
    'vit': (
        *_ATTENTION_RENAMES,
        (r'encoder\.layer\.', 'layers.'),
        (r'intermediate\.dense\.', 'mlp.fc1.'),
        (r'output\.dense\.', 'mlp.fc2.'),
    ),
}


class TransformersTower(Tower):
    """A tower around the transformers model `model`.

    Attributes:
        display_name: The name of the tower in messages.
        loads_heads: Whether the tower also has pretrained heads. It is then initialized through
            `read_pretrained`. Otherwise `from_pretrained` is used, which also reads sharded files.
        separate_modules: The submodules whose tensors are not in the weights file of such a tower.
    """

    display_name: str
    loads_heads = False
    separate_modules: tuple[str, ...] = ()
    model: 'PreTrainedModel'

    def init_weights(self) -> None:
        """Load the weights that `pretrained` names."""
        source, name = self.pretrained, self.display_name
        if source is None:
            print_log(f'{name}: random initialization (pretrained=None)', logger='current')
        elif self.loads_heads:
            state_dict = self.read_pretrained(locate_weights(source, self.revision))
            load_pretrained_state(self, state_dict, source, name, self.separate_modules)
        else:
            load_pretrained_state(self.model, self._fetch_model_state(source), source, name)

    def read_pretrained(self, path: Path) -> StateDict:
        """Return the tensors of the file `path` under this tower's keys, ignoring config.json."""
        prefix, state_dict = f'{getattr(self.model, "base_model_prefix", "")}.', {}
        for key, tensor in read_state_dict(path).items():
            # The original BERT files use TensorFlow's names.
            key = key.replace('Norm.gamma', 'Norm.weight').replace('Norm.beta', 'Norm.bias')
            state_dict[key.removeprefix(prefix)] = tensor
        model_state = self._select_model_state(state_dict)
        return {f'model.{key}': tensor for key, tensor in model_state.items()}

    def _fetch_model_state(self, source: str) -> StateDict:
        import transformers

        class_name = _CLASS_NAMES.get(self.model.config.model_type, 'AutoModel')
        with translate_hub_errors(source):
            model, report = getattr(transformers, class_name).from_pretrained(
                source, revision=self.revision, output_loading_info=True, trust_remote_code=False
            )
        # transformers fills missing keys with random values.
        state_dict, missing_keys = model.state_dict(), report['missing_keys']
        loaded = {key: tensor for key, tensor in state_dict.items() if key not in missing_keys}
        return self._select_model_state(loaded)

    def _select_model_state(self, state_dict: StateDict) -> StateDict:
        canonical: StateDict = {}
        for key, tensor in state_dict.items():
            canonical |= _split_tensor(tensor, _translate_key(key, self.model.config.model_type))
        return {key: canonical[key] for key in self.model.state_dict() if key in canonical}


def read_config(source: str, modality: str, revision: str | None = None) -> 'PretrainedConfig':
    """Read the config of `source`. For a dual encoder, `modality` selects 'vision' or 'text'."""
    from transformers import AutoConfig

    with translate_hub_errors(source):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    return getattr(config, f'{modality}_config', None) or config


def build_config(architecture: Mapping[str, Any]) -> 'PretrainedConfig':
    """Build a transformers config from the safe settings of `architecture`."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**filter_safe_settings(architecture))


def filter_safe_settings(architecture: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    """Keep the public scalar settings. Others can make transformers download and run code."""
    return {
        name: value
        for name, value in architecture.items()
        if isinstance(value, bool | int | float | str)
        and not name.startswith('_')
        and not name.endswith(('implementation', '_config'))
    }


def build_model(config: 'PretrainedConfig') -> 'PreTrainedModel':
    """Build a randomly initialized model whose state dict has canonical keys."""
    import transformers

    if class_name := _CLASS_NAMES.get(config.model_type):
        model = getattr(transformers, class_name)(config)
        model = getattr(model, 'vision_model', getattr(model, 'text_model', model))
    else:
        auto_class = transformers.AutoModel
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    register_key_translation(model, config.model_type)
    return model


def register_key_translation(model: nn.Module, model_type: str) -> None:
    """Add hooks that save and load `model` with canonical keys, if its own keys differ."""
    key_map = {key: _translate_key(key, model_type) for key in model.state_dict()}
    if any(canonical_keys != [key] for key, canonical_keys in key_map.items()):
        model.register_state_dict_post_hook(partial(_convert_to_canonical, key_map))
        model.register_load_state_dict_pre_hook(partial(_convert_from_canonical, key_map))


def _convert_to_canonical(
    key_map: dict[str, list[str]], _module: nn.Module, state: StateDict, prefix: str, *_: object
) -> None:
    for key, canonical_keys in key_map.items():
        if prefix + key in state:
            prefixed_keys = [prefix + name for name in canonical_keys]
            state |= _split_tensor(state.pop(prefix + key), prefixed_keys)


def _convert_from_canonical(
    key_map: dict[str, list[str]], _module: nn.Module, state: StateDict, prefix: str, *_: object
) -> None:
    for key, canonical_keys in key_map.items():
        if all(prefix + name in state for name in canonical_keys):
            chunks = [state.pop(prefix + name) for name in canonical_keys]
            state[prefix + key] = torch.cat(chunks) if len(chunks) > 1 else chunks[0]


def _split_tensor(tensor: Tensor, keys: list[str]) -> StateDict:
    return dict(zip(keys, tensor.chunk(len(keys)) if len(keys) > 1 else [tensor], strict=True))


def _translate_key(key: str, model_type: str) -> list[str]:
    """Return the canonical key, or two keys for DINOv2's fused SwiGLU projection."""
    modality = 'vision' if model_type in VISION_MODELS else 'text'
    key = re.sub(rf'^(\w+\.)?{modality}_model\.', '', key)
    for pattern, replacement in _KEY_RENAMES.get(model_type, ()):
        key = re.sub(pattern, replacement, key)
    if '.mlp.weights_in.' in key:
        return [key.replace('weights_in', name) for name in ('gate_proj', 'up_proj')]
    return [key]

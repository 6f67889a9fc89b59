"""Format versions, and the migration of older files and configs. Imports no torch.

This is the only module that knows earlier formats. Format 2 moved the learned queries into a query
source. Format 3 renamed tensors, `meta` keys and a hook.
"""

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from irvg_mm.errors import InputError

if TYPE_CHECKING:
    from torch import nn

FORMAT_VERSION = 3

_META_RENAMES = {
    'data': 'dataset_summaries',
    'interim': 'is_interim',
    'layout': 'batch_layout',
    'left_out': 'omitted_towers',
    'random': 'rng_states',
    'started_from': 'finetuned_from',
    'updates': 'num_updates',
}
_MESSAGE_HUB_RENAMES = {'settling': 'early_stopping'}
_HOOK_RENAMES = {'SettlingHook': 'LossEarlyStoppingHook'}
# Submodules, parameters and buffers, by the class that owns them. The checksum of an omitted tower
# covers the names of its hub tensors, so those are never renamed.
_ATTRIBUTE_RENAMES = {
    'IRVG': {'seen_absent': 'trained_on_absent'},
    'BackboneImageEncoder': {'coordinates': 'coordinate_embedding'},
    'OpenWordEncoder': {'table': 'word_table'},
    'WordEmbeddingTable': {
        'pieces': 'token_keys',
        'listed': 'embeddings',
        'mapping': 'regression_weight',
    },
    'TowerAdapter': {
        'image': 'image_projection',
        'text': 'text_projection',
        'coordinates': 'coordinate_embedding',
    },
    'CoordinateEmbedding': {'directions': 'weight'},
    'TextAttentionPooling': {'gates': 'attention_scorer'},
    'MFSDHead': {
        'queries': 'query_sources.0.embeddings',  # format 1
        'existence': 'presence_head',
        'box': 'box_head',
        'sources': 'query_sources',
        'plurals': 'plural_head',
    },
    '_DecoderStage': {'peer_attention': 'self_attention'},
    'PluralHead': {
        'wording': 'plural_classifier',
        'member': 'member_classifier',
        'seen_several': 'trained_on_multiple',
    },
    'PeakQueries': {
        'hidden': 'hidden_layer',
        'wishes': 'text_gate',
        'guess': 'prediction_head',
        'place': 'box_embedding',
    },
    'DetrQueries': {
        'categories': 'category_matcher',
        'colours': 'color_matcher',
        'looks': 'appearance_projection',
        'cues': 'feature_mlp',
        'wishes': 'text_gate',
    },
    '_NameMatcher': {
        'embedded': 'name_embeddings',
        'correction': 'residual_classifier',
        'gates': 'attention_scorer',
    },
    'WordQueries': {
        'common': 'contrast_vocabulary',
        'reader': 'context_block',
        'links': 'word_attention',
        'chooser': 'proposal_scorer',
        'colours': 'color_classifier',
        'places': 'position_mlp',
        'judge': 'word_verifier',
        'is_whole': 'quality_head',
        'ceiling': 'max_logit',
        'queries': 'query_projection',
        'members': 'member_mlp',
        'counting': 'count_gate_offset',
        'numbers': 'count_gate',
    },
    'ContrastVocabulary': {'detector': 'owlvit_embeddings', 'describer': 'siglip_embeddings'},
    '_ContextBlock': {
        'neighbours': 'window_projection',
        'links': 'attention',
        'values': 'v_proj',
        'merging': 'out_proj',
    },
    '_RelativeAttentionWeights': {'projection': 'qk_proj', 'by_distance': 'position_bias'},
    '_ProposalScorer': {
        'naming': 'attention_scorer',
        'trust': 'fusion_weights',
        'looks': 'objectness_head',
        'shape': 'size_prior_mlp',
    },
    '_WordVerifier': {
        'evidence': 'match_projection',
        'mixing': 'mixing_projection',
        'verdict': 'classifier',
        'wishes': 'position_weights',
    },
    'ClassFinder': {
        'regions': 'region_projection',
        'details': 'dense_projection',
        'context': 'context_block',
        'named': 'zero_shot_projection',
        'trust': 'zero_shot_weights',
        'first': 'first_roi_head',
        'second': 'second_roi_head',
    },
    '_RoIHead': {'samples': 'roi_projection', 'verdict': 'prediction_head'},
    'RunningNorm': {'moments': 'running_moments', 'batches': 'batch_count'},
}


def check_format_version(spec: object, source: str, version: int = FORMAT_VERSION) -> None:
    """Raise an `InputError` naming `source` unless `spec` has a format from 1 to `version`."""
    if not isinstance(spec, dict) or not isinstance(spec.get('format_version'), int):
        raise InputError(f'{source}: the file does not describe an irvg_mm model')
    if not 1 <= spec['format_version'] <= version:
        raise InputError(
            f'{source}: the file has format version {spec["format_version"]}, and this irvg_mm '
            f'reads up to version {version}; upgrade irvg_mm'
        )


def migrate_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a file's `meta` in the current format."""
    meta = _rename_keys(meta, _META_RENAMES)
    spec = meta.get('spec')
    if isinstance(spec, dict) and spec.get('format_version') in range(1, FORMAT_VERSION):
        meta['spec'] = spec | {'format_version': FORMAT_VERSION}
    return meta


def migrate_checkpoint(checkpoint: dict[str, Any], model: 'nn.Module') -> None:
    """Upgrade `checkpoint` in place, for loading into `model`. A current one is unchanged.

    Tensors keep their order, which the optimizer state relies on.
    """
    checkpoint['meta'] = migrate_meta(checkpoint.get('meta', {}))
    for name, prefix in (('state_dict', ''), ('ema_state_dict', 'module.')):
        if name in checkpoint:
            renames = {
                key: prefix + _migrate_tensor_name(model, key.removeprefix(prefix))
                for key in checkpoint[name]
                if key.startswith(prefix)
            }
            if any(old != new for old, new in renames.items()):
                checkpoint[name] = _rename_keys(checkpoint[name], renames)
    if isinstance(message_hub := checkpoint.get('message_hub'), dict):
        for name in {'runtime_info', 'resumed_keys'} & message_hub.keys():
            message_hub[name] = _rename_keys(message_hub[name], _MESSAGE_HUB_RENAMES)


def migrate_config(config: MutableMapping[str, Any]) -> None:
    """Rename, in place, the hook types in a `config` that an earlier version saved."""
    for hook in config.get('custom_hooks') or ():
        if isinstance(hook, dict) and hook.get('type') in _HOOK_RENAMES:
            hook['type'] = _HOOK_RENAMES[hook['type']]


def migrate_custom_keys(custom_keys: Mapping[str, Any], model: 'nn.Module') -> dict[str, Any]:
    """Return `paramwise_cfg.custom_keys`, plus the parameters that it matches by a former name."""
    migrated = dict(custom_keys)
    keys = sorted(custom_keys, key=lambda key: (-len(key), key))  # MMEngine's precedence
    for name, _ in model.named_parameters():
        former_name = _get_former_name(model, name)
        key = next((key for key in keys if key in name or key in former_name), None)
        if key is not None and key not in name:
            migrated[name] = custom_keys[key]
    return migrated


def _rename_keys(mapping: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in mapping.items()}


def _get_attribute_renames(module: object) -> dict[str, str]:
    """Return the renames of the irvg_mm classes that `module` is an instance of.

    A user's module therefore keeps its own names, even if they equal former irvg_mm names.
    """
    return {
        old: new
        for cls in type(module).__mro__
        if cls.__module__.startswith('irvg_mm.')
        for old, new in _ATTRIBUTE_RENAMES.get(cls.__name__, {}).items()
        if not hasattr(module, old)
    }


def _migrate_tensor_name(module: object, name: str) -> str:
    components = []
    for component in name.split('.'):
        components.append(_get_attribute_renames(module).get(component, component))
        module = getattr(module, components[-1], None)
    return '.'.join(components)


def _get_former_name(module: object, name: str) -> str:
    components = []
    for component in name.split('.'):
        former_names = {new: old for old, new in _get_attribute_renames(module).items()}
        components.append(former_names.get(component, component))
        module = getattr(module, component)
    return '.'.join(components)

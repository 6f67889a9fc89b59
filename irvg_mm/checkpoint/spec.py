"""The spec: a model's options and test pipeline as plain data, stored with its weights.

A config is Python code, and its `type` may name any importable object. A spec comes from untrusted
files, so it may only name the modules and transforms that `registry.py` allows.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, override

import numpy as np
from mmdet.registry import MODELS, TRANSFORMS
from mmengine.dataset import Compose
from mmengine.registry import Registry
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from irvg_mm.checkpoint.migration import FORMAT_VERSION, check_format_version
from irvg_mm.checkpoint.registry import (
    UnsafeSpecError,
    get_registered_class,
    restrict_registry_lookups,
    sanitize_options,
)
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.utils.text import detect_vocabulary_scripts

# These only matter when training starts, and can import a package or download a file.
_DROPPED_KEYS = ('_scope_', 'init_cfg')
# Options that may differ between a checkpoint and the config that tests or resumes it.
_TRAINING_ONLY_KEYS = re.compile(
    '^(pretrained|presence_threshold|frozen_stages|norm_eval|requires_grad|with_cp|init_cfg)$'
    '|^scripts$|^assigner$|^fold_norms$|^in_channels$|^revision$|^lexicon$|^loss_|drop|_weight$'
    '|_version$'
)
_RANDOM_INITIALIZERS = (
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
)


class SkipParameterInit(TorchFunctionMode):
    """Skips the random initialization of parameters that a file is about to overwrite.

    Unlike the meta device, it still computes non-persistent buffers.
    """

    @override
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs['tensor']
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


def create_spec(model: IRVG, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `format_version`, `model` options and test `pipeline` of a model and its config.

    The options include the towers' architectures and tokenizer, so rebuilding needs no download.
    """
    options = _convert_to_plain_data(config['model'])
    for name, tower in model.towers.items():
        options[f'{name}_encoder'] |= _convert_to_plain_data(tower.self_contained_options())
    options['presence_threshold'] = model.presence_threshold
    if scripts := model.data_preprocessor.scripts:
        options['data_preprocessor']['scripts'] = sorted(scripts)
    pipeline = [
        {'type': 'ResizeLongSide', 'size': model.data_preprocessor.canvas},
        {'type': 'PackGroundingInputs'},
    ]
    if dataloader := config.get('test_dataloader') or config.get('val_dataloader'):
        pipeline = _convert_to_plain_data(dataloader['dataset']['pipeline'])
    return {'format_version': FORMAT_VERSION, 'model': options, 'pipeline': pipeline}


def build_from_spec(spec: Any, source: str) -> tuple[IRVG, Compose]:
    """Build the model, with uninitialized parameters, and its test pipeline from `spec`."""
    check_format_version(spec, source)
    with open_restricted_builder(source) as build:
        pipeline = Compose([build(TRANSFORMS, transform) for transform in spec['pipeline']])
        with SkipParameterInit():
            model = build(MODELS, spec['model'])
    if not isinstance(model, IRVG):
        raise InputError(f'{source}: the file does not describe an irvg_mm model')
    return model, pipeline


@contextmanager
def open_restricted_builder(source: str) -> Iterator[Callable[..., Any]]:
    """Yield `build(registry, options, **trusted_arguments)` for options from the file `source`."""

    def build(registry: Registry, options: object, **trusted_arguments: object) -> Any:
        safe_options = sanitize_options(_convert_to_plain_data(options), registry)
        return registry.build(safe_options | trusted_arguments)

    try:
        with restrict_registry_lookups():
            yield build
    except UnsafeSpecError as error:
        raise InputError(f'{source}: {error}') from error
    except Exception as error:  # untrusted options can raise any exception
        raise InputError(f'{source}: the model spec is invalid: {error!s:.300}') from error


def restore_presence_threshold(model: IRVG, config: Mapping[str, Any], spec: object) -> None:
    """Give `model` the presence threshold of `spec`, unless `config` sets one."""
    if config['model'].get('presence_threshold') is None and isinstance(spec, dict):
        model.presence_threshold = spec.get('model', {}).get('presence_threshold', 0.5)


def restore_scripts(model: IRVG, spec: object) -> None:
    """Add the writing systems listed in `spec`, or else those of its vocabulary, to `model`."""
    options = spec.get('model', {}) if isinstance(spec, dict) else {}
    if not (scripts := options.get('data_preprocessor', {}).get('scripts')):
        tokenizer = model.data_preprocessor.tokenizer
        if isinstance(tokenizer_json := options.get('text_encoder', {}).get('tokenizer'), str):
            tokenizer = Tokenizer.from_str(tokenizer_json)
        scripts = detect_vocabulary_scripts(tokenizer)
    model.data_preprocessor.scripts |= set(map(str, scripts))


def check_spec_compatibility(
    model: IRVG, config: Mapping[str, Any], spec: object, source: str
) -> None:
    """Raise an `InputError` if `config` contradicts the `spec` stored in the file `source`.

    Matching tensor shapes do not rule out a different `num_heads`, `merge` or `canvas`.
    """
    if not isinstance(spec, dict) or 'model' not in spec:
        return
    configured = dict(_flatten_options(create_spec(model, config)['model']))
    stored = dict(_flatten_options(spec['model']))
    for key in sorted(configured.keys() & stored.keys()):
        if configured[key] != stored[key]:
            raise InputError(
                f'{source}: the checkpoint was trained with {key} = {stored[key]!r:.40}, '
                f'but the config has {configured[key]!r:.40}; '
                'restore that value, or fine-tune with load_from'
            )


def _flatten_options(options: object, prefix: str = 'model') -> Iterator[tuple[str, object]]:
    """Yield the dotted keys and values that affect inference, including constructor defaults."""
    if isinstance(options, list | tuple) and options and isinstance(options[0], dict):
        yield prefix, len(options)
        for index, item in enumerate(options):
            yield from _flatten_options(item, f'{prefix}.{index}')
    elif isinstance(options, dict):
        if cls := get_registered_class(options):
            defaults = {
                name: parameter.default
                for name, parameter in inspect.signature(cls).parameters.items()
                if parameter.default is not parameter.empty
            }
            options = defaults | options | {'type': cls.__name__}  # resolves registered aliases
        for key, value in options.items():
            if key == 'tokenizer' and isinstance(value, str):
                value = Tokenizer.from_str(value).get_vocab().items()  # the JSON varies by version
            if not _TRAINING_ONLY_KEYS.search(key):
                yield from _flatten_options(value, f'{prefix}.{key}')
    else:
        yield prefix, list(options) if isinstance(options, tuple) else options


def _convert_to_plain_data(value: object) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _convert_to_plain_data(value[key]) for key in value if key not in _DROPPED_KEYS
        }
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_convert_to_plain_data, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.__name__ if isinstance(value, type) else value

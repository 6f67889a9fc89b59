"""The allowlist of classes that an untrusted spec may build, and a registry scope that enforces it.

A spec is the model and pipeline options that a model file stores; see `spec.py`.

MMEngine's and MMCV's builders use the registry of the current scope, whichever registry they were
called on. They import `<scope>.registry` to find it, so this module must keep its name.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, override

import mmdet.registry
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.registry import DefaultScope, Registry

from irvg_mm.errors import InputError
from irvg_mm.models.utils.transformers_models import CONTRASTIVE_TEXT_MODELS, VISION_MODELS

_LIBRARY_PREFIXES = ('mm', 'torch', 'transformers')
# Other classes of those libraries execute config files or import modules by name.
_ALLOWED_LIBRARY_MODULES = (
    'mmdet.models.backbones.',
    'mmdet.models.necks.',
    'mmdet.models.layers.',
    'mmdet.models.losses.',
    'mmcv.cnn.bricks.',
    'torch.nn.modules.',
)
# Building other transformers models can download backbones or kernels, which are code.
_ALLOWED_MODEL_TYPES = (
    *('albert', 'bert', 'camembert', 'deberta', 'deberta-v2', 'distilbert', 'electra'),
    *('mobilebert', 'modernbert', 'mpnet', 'roberta', 'xlm-roberta'),
    *CONTRASTIVE_TEXT_MODELS,
    *VISION_MODELS,
)

_SCOPE = __name__.removesuffix('.registry')
_SCOPE_LOCK = threading.RLock()  # the default scope is process-wide
_IS_RESTRICTED = ContextVar('is_restricted', default=False)  # other threads build trusted configs


class UnsafeSpecError(InputError):
    """A spec contains a class or a value that is not on the allowlist."""


class _RestrictedRegistry(Registry):
    parent: Registry

    @override
    def get(self, key: str) -> type | None:
        if _IS_RESTRICTED.get():
            return _get_allowed_class(str(key), self.parent)
        return self.parent.get(key)


for _parent in vars(mmdet.registry).values():
    if isinstance(_parent, Registry) and _parent.scope == 'mmdet':
        _RestrictedRegistry(_parent.name, parent=_parent, scope=_SCOPE)


@contextmanager
def restrict_registry_lookups() -> Iterator[None]:
    """Check every name that this thread's builders look up against the allowlist.

    Checking each `type` is not enough, because modules derive types from other arguments:
    `ConvModule` imports whatever its `padding_mode` names, and calls it with its `padding`.
    """
    for registry in (MODELS, TASK_UTILS, mmdet.registry.TRANSFORMS):
        _list_classes(registry)  # runs the lazy imports, which must not be restricted
    with _SCOPE_LOCK, DefaultScope.overwrite_default_scope(_SCOPE):
        token = _IS_RESTRICTED.set(True)
        try:
            yield
        finally:
            _IS_RESTRICTED.reset(token)


def get_registered_class(options: Mapping[str, Any]) -> type | None:
    """Return the class in `MODELS` that `options['type']` names, or None."""
    return _list_classes(MODELS).get(str(options.get('type')).removeprefix('mmdet.'))


def sanitize_options(value: Any, registry: Registry) -> Any:
    """Return a copy of the nested options `value` in which `pretrained` downloads nothing.

    Raises:
        UnsafeSpecError: If `value` holds anything but plain data and allowed types of `registry`.
    """
    if isinstance(value, list | tuple):
        items = [sanitize_options(item, registry) for item in value]
        # A module that calls dict() on key-value pairs would create unchecked options.
        if 'type' in items or '_scope_' in items:
            raise UnsafeSpecError('a list in the model options contains a "type" or "_scope_" key')
        return type(value)(items)
    if not isinstance(value, dict):
        if value is None or isinstance(value, str | int | float):
            return value
        raise UnsafeSpecError(f'the model options contain a {type(value).__name__} object')
    options = {key: sanitize_options(item, registry) for key, item in value.items()}
    cls = _get_allowed_class(str(options['type']), registry) if 'type' in options else None
    is_user_class = cls and not cls.__module__.startswith((*_LIBRARY_PREFIXES, 'irvg_mm.'))
    if 'pretrained' in options and not is_user_class:
        options['pretrained'] = None
    if isinstance(architecture := options.get('architecture'), dict):
        model_type = architecture.get('model_type', 'bert')
        if model_type not in _ALLOWED_MODEL_TYPES:
            raise UnsafeSpecError(
                f'model_type {model_type!r:.40} is not allowed, because it could fetch and run '
                'code; if you trust the model, load it with its config'
            )
    return options


def _list_classes(registry: Registry) -> dict[str, type]:
    """Return the classes of `registry` and its parents. `registry.get` could import a module."""
    registry.import_from_location()
    return (_list_classes(registry.parent) if registry.parent else {}) | registry.module_dict


def _get_allowed_class(name: str, registry: Registry) -> type:
    # A model's options contain assigners, which are registered in `TASK_UTILS`, not in `MODELS`.
    assigners = _list_classes(TASK_UTILS) if registry is MODELS else {}
    cls = (assigners | _list_classes(registry)).get(name.removeprefix('mmdet.'))
    if cls is None:
        raise UnsafeSpecError(
            f'the model needs {name!r:.80}, which is not registered; if you trust the module '
            'that defines it, import that first (--import MODULE)'
        )
    module = cls.__module__
    if module.startswith(_LIBRARY_PREFIXES) and not module.startswith(_ALLOWED_LIBRARY_MODULES):
        raise UnsafeSpecError(f'type {name!r} is not allowed, because it could run code')
    return cls

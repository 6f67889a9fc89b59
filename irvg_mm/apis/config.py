"""Loads configs, and lists the files that a config reads."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config
from PIL import Image

from irvg_mm.checkpoint.migration import migrate_config
from irvg_mm.compat import CONFIG_ROOT, PROJECT_ROOT, list_config_files, resolve_packaged_config
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.records.io import iter_input_paths
from irvg_mm.utils.fileio import OutputFile

__all__ = [
    'CONFIG_ROOT',
    'PROJECT_ROOT',
    'convert_config_errors',
    'extend_import_path',
    'iter_config_inputs',
    'load_config',
]

_BUILTIN_IMPORTS = ['irvg_mm.datasets', 'irvg_mm.models', 'irvg_mm.engine', 'irvg_mm.evaluation']
_OUTPUT_KEYS = ('out_file', 'out_dir', 'work_dir')
# Registries and constructors raise a plain `KeyError` or `TypeError`, with no field to test.
_CONFIG_ERROR_PATTERN = re.compile(
    r'\S+ is not in the \S+ registry|\S+__init__\(\) (got an unexpected|missing).*'
)


def load_config(path: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Load a config, which executes its file, and import its `custom_imports`.

    Args:
        path: A file, or a packaged config such as `irvg_mm::irvg/irvg_tiny_shapes.py`.
        overrides: Values by dotted key, such as `{'train_cfg.max_epochs': 1}`.

    Raises:
        InputError: If the file is missing or invalid.
    """
    config_path = resolve_packaged_config(str(path)) or Path(path).expanduser()
    if not config_path.is_file():
        raise InputError(f'{path}: no such config file')
    try:
        config = Config.fromfile(config_path, import_custom_modules=False)
        config.merge_from_dict(dict(overrides or {}))
        _import_custom_modules(config, config_path.parent)
    except IrvgError:
        raise
    except Exception as error:
        raise InputError(f'{path}: {type(error).__name__}: {error}') from error
    migrate_config(config)
    return config


def extend_import_path(*directories: Path) -> None:
    """Add `directories` and the working directory to `sys.path`.

    They are appended, so that their files cannot shadow installed modules.
    """
    for directory in (*directories, Path()):
        if (entry := str(directory.resolve())) not in sys.path:
            sys.path.append(entry)


@contextmanager
def convert_config_errors(config: Config) -> Iterator[None]:
    """Convert the error for an unknown `type` or argument in `config` to an `InputError`."""
    try:
        yield
    except (KeyError, TypeError) as error:
        match = _CONFIG_ERROR_PATTERN.search(str(error.args[0]) if error.args else '')
        if match is None:
            raise
        raise InputError(f'{config.filename}: {match[0].replace(".__init__()", "")}') from error


def iter_config_inputs(
    config: Config, split: str, outputs: Iterable[OutputFile] | None = None
) -> Iterator[str | Path]:
    """Yield the files that no output may replace: `config`, its bases, its paths and its images.

    Reading the training records is slow. So if `outputs` is given and contains no existing image,
    only the images of `split` are listed.
    """
    yield from list_config_files(config)
    yield from _iter_possible_paths(config.to_dict())
    may_replace_image = outputs is None or any(_is_image_file(output.path) for output in outputs)
    for name in ('train', 'val', 'test') if may_replace_image else (split,):
        yield from _iter_dataset_paths(config.get(f'{name}_dataloader'))


def _import_custom_modules(config: Config, config_directory: Path) -> None:
    options = config.get('custom_imports') or {}
    if not isinstance(options, dict):
        raise TypeError("custom_imports must look like dict(imports=['my_module'])")
    module_names = options.get('imports') or []
    module_names = [module_names] if isinstance(module_names, str) else module_names
    user_imports = [name for name in module_names if name not in _BUILTIN_IMPORTS]
    for name in _BUILTIN_IMPORTS:
        import_module(name)
    if user_imports:
        extend_import_path(config_directory)
    for name in user_imports:
        try:
            import_module(name)
        except ImportError as error:
            if not options.get('allow_failed_imports'):
                raise
            warnings.warn(f'skipping the import of {name}: {error}', stacklevel=1)
    # A config's list replaces the inherited list, so the built-in modules are added back.
    config.custom_imports = {**options, 'imports': _BUILTIN_IMPORTS + user_imports}


def _is_image_file(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        Image.open(path).close()  # reads only the header
    except OSError:
        return False
    except Image.DecompressionBombError:
        pass
    return True


def _iter_dataset_paths(node: object) -> Iterator[Path]:
    """Yield the records files and images of every dataset nested in the config `node`."""
    if isinstance(node, Mapping):
        data_root, image_root = node.get('data_root') or '', node.get('image_root')
        image_directory = None if image_root is None else Path(data_root, image_root)
        for file in _iter_possible_paths(node.get('ann_file')):
            with suppress(InputError):  # reported later, when the dataset is built
                yield from iter_input_paths(Path(data_root, file), image_directory)
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _iter_dataset_paths(child)


def _iter_possible_paths(node: object, data_root: str = '') -> Iterator[Path]:
    """Yield every string in the config `node` as a path, since a custom module may open any."""
    if isinstance(node, str):
        yield from {Path(node), Path(data_root, node)}
    elif isinstance(node, Mapping):
        for key, child in node.items():
            if key not in _OUTPUT_KEYS:
                yield from _iter_possible_paths(child, node.get('data_root') or data_root)
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _iter_possible_paths(child, data_root)

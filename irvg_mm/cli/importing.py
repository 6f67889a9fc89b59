"""Import the modules that `--import` names."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from irvg_mm.apis.config import extend_import_path
from irvg_mm.errors import InputError


def import_user_module(name: str) -> None:
    """Import `name`, a module name or the path of a file or package, or raise an `InputError`."""
    try:
        if name.endswith('.py') or '/' in name:
            _import_path(Path(name).expanduser().resolve())
        else:
            extend_import_path()
            import_module(name)
    except (Exception, SystemExit) as error:  # User code can raise anything.
        prefix = '' if isinstance(error, ImportError) else f'{type(error).__name__}: '
        raise InputError(f'--import {name}: {prefix}{error}') from error


def _import_path(path: Path) -> None:
    path = path.parent if path.name == '__init__.py' else path
    file = path / '__init__.py' if path.is_dir() else path
    if not file.is_file() or file.suffix != '.py':
        raise ImportError('no such Python file or package')
    # Use the qualified name, so that a later import by a config or package does not run it again.
    parts, root = [path.stem], path.parent
    while (root / '__init__.py').is_file():
        parts, root = [root.name, *parts], root.parent
    extend_import_path(root)
    name = '.'.join(parts)
    if _resolves_to_file(name, file):
        import_module(name)
    elif str(file) not in sys.modules:  # An installed module shadows `name`, as with `json.py`.
        spec = spec_from_file_location(str(file), file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _resolves_to_file(module_name: str, file: Path) -> bool:
    try:
        spec = find_spec(module_name)
    except (ImportError, ValueError):
        return False
    return spec is not None and Path(spec.origin or '').resolve() == file

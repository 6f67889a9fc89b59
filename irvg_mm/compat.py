"""Every patch of MMCV and MMEngine, and wrappers around the private members of libraries.

Import this module before `mmdet`. It does not import torch.
"""

import importlib.machinery
import importlib.util
import logging
import pkgutil
import pprint
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from irvg_mm.errors import InputError, IrvgError

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.optim import OptimWrapper, ReduceOnPlateauParamScheduler
    from mmengine.runner import Runner
    from torch.nn.parallel import DistributedDataParallel

_PACKAGE_ROOT = Path(__file__).resolve().parent
# Contains configs/, tools/ and model-index.yml: `.mim` in a wheel, otherwise the repository root.
PROJECT_ROOT = _PACKAGE_ROOT / '.mim' if (_PACKAGE_ROOT / '.mim').is_dir() else _PACKAGE_ROOT.parent
CONFIG_ROOT = PROJECT_ROOT / 'configs'


def resolve_packaged_config(name: str) -> Path | None:
    """Return the file for a `name` like `irvg_mm::PATH` or `mmdet::PATH`, otherwise None."""
    package, separator, relative_path = name.partition('::')
    if separator and package == 'irvg_mm':
        root = CONFIG_ROOT
    elif separator and package == 'mmdet':
        root = Path(importlib.import_module('mmdet').__path__[0], '.mim', 'configs')
    else:
        return None
    if not (root / relative_path).is_file():
        raise InputError(f'{name}: no such config file in {root}')
    return root / relative_path


def list_config_files(config: 'Config') -> list[str]:
    """List the paths of `config` and of its base configs."""
    # MMEngine concatenates the files in `text`, each preceded by a line with its path.
    lines = [*config.text.splitlines(), config.filename or '']
    return [line for line in lines if line.endswith(('.py', '.json', '.yaml', '.yml'))]


def dump_config(config: 'Config') -> str:
    """Return the text of a config file that loads as `config`, whatever its strings contain."""
    if config.filename and not config.filename.endswith('.py'):
        return config.dump()
    # `Config.dump` does not escape dict keys, so a key from a model file could inject code.
    options = sorted(config.to_dict().items())
    text = ''.join(f'{key} = {pprint.pformat(value, width=100)}\n' for key, value in options)
    # Every substitution of `Config.fromfile` starts with `{{`, which can occur only in a string.
    return text.replace('{{', r'{\x7b')


def disable_config_formatting(config: 'Config') -> None:
    """Skip yapf, which takes seconds, when `config` is logged or dumped."""
    object.__setattr__(config, '_format_python_code', False)


def parse_cfg_option_value(text: str) -> object:
    """Parse the `text` of a value in `--cfg-options KEY=VALUE` as MMEngine does."""
    from mmengine.config import DictAction

    return DictAction._parse_iterable(text)


def log_warning(message: str) -> None:
    """Log `message` to the runner's `MMLogger`, or to this module's logger if there is none."""
    from mmengine.logging import MMLogger

    # MMEngine's fallback logger writes to standard output, which is reserved for results.
    has_runner = bool(MMLogger._instance_dict.keys() - {'mmengine'})
    logger = MMLogger.get_current_instance() if has_runner else logging.getLogger(__name__)
    logger.warning(message)


def has_loaded_checkpoint(runner: 'Runner') -> bool:
    """Return whether `runner` has loaded a checkpoint."""
    return runner._has_loaded


def is_resuming_training(runner: 'Runner') -> bool:
    """Return whether `runner` is resuming and has already built its training loop."""
    return bool(runner._resume) and not isinstance(runner._train_loop, dict | None)


def get_accumulation_steps(optim_wrapper: 'OptimWrapper') -> int:
    """Return the number of batches over which `optim_wrapper` accumulates gradients."""
    return optim_wrapper._accumulative_counts


def reset_plateau_scheduler(scheduler: 'ReduceOnPlateauParamScheduler') -> None:
    """Clear the best score and the counters of `scheduler`."""
    scheduler._reset()


def remove_ddp_hooks(ddp_model: 'DistributedDataParallel') -> None:
    """Remove the autograd hooks of `ddp_model`, so that its module can be wrapped again."""
    ddp_model._remove_autograd_hooks()


class _CompiledOpsStub(ModuleType):
    """Replaces MMCV's compiled ops, which `mmdet.models` imports but this package never calls."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('__'):
            raise AttributeError(name)

        def raise_missing_op(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(
                f'the compiled op {name!r} needs a full MMCV build, but mmcv-lite is installed'
            )

        return raise_missing_op


def _stub_compiled_ops() -> None:
    name = 'mmcv._ext'
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        module = _CompiledOpsStub(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, loader=None)
        sys.modules[name] = module


def _restore_find_loader() -> None:
    # Removed in Python 3.14. MMEngine and MMCV call it only to test whether a module exists.
    vars(pkgutil).setdefault('find_loader', importlib.util.find_spec)


def _filter_mmengine_warnings() -> None:
    # MMEngine's own code triggers these, so users cannot act on them.
    warnings.filterwarnings('ignore', message='.*torch.jit.*deprecated')
    warnings.filterwarnings('ignore', message='`TorchScript` support for functional optimizers')
    # tqdm's lock sets the default start method, which MMEngine then changes to `fork`.
    warnings.filterwarnings('ignore', message='Multi-processing start method `fork` is different')


def _check_opencv() -> None:
    # MMEngine depends on opencv-python, which needs libGL; headless servers often lack it.
    try:
        importlib.import_module('cv2')
    except ImportError as error:
        raise IrvgError(
            f'cannot import OpenCV ({error}); run: {sys.executable} -m pip install '
            '--force-reinstall --no-deps opencv-python-headless'
        ) from None


def _patch_package_lookup() -> None:
    # MMEngine locates packages with pkg_resources, which setuptools 82 removed.
    from mmengine.config import config

    config.is_installed = lambda name: importlib.util.find_spec(name) is not None
    config.get_installed_path = lambda name: importlib.import_module(name).__path__[0]


def _patch_base_config_lookup() -> None:
    # MMEngine supports a fixed list of packages, and parses all their metafiles for each base.
    from mmengine.config import Config

    original_get_cfg_path = Config._get_cfg_path

    def get_cfg_path(base_name: str, child_path: str) -> tuple[str, str | None]:
        if base_name.startswith('irvg_mm::'):
            # No `_scope_`, because this package's classes are in MMDetection's registries.
            return str(resolve_packaged_config(base_name)), None
        with suppress(InputError):  # MMEngine also accepts a name without `.py`
            if path := resolve_packaged_config(base_name):
                return str(path), 'mmdet'
        return original_get_cfg_path(base_name, child_path)

    Config._get_cfg_path = staticmethod(get_cfg_path)


_filter_mmengine_warnings()
_restore_find_loader()
_check_opencv()
_stub_compiled_ops()
_patch_package_lookup()
_patch_base_config_lookup()

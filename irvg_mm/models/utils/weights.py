"""Locating, reading and loading weights files, without running any code from them."""

import argparse
import logging
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from mmengine.logging import print_log
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from irvg_mm.errors import InputError

StateDict = dict[str, Tensor]

_LOGGER = logging.getLogger(__name__)
_MAX_REASON_CHARS = 200
_HUB_FILE_NAMES = ('model.safetensors', 'pytorch_model.bin')
_WEIGHTS_SUFFIXES = ('.pth', '.pt', '.bin', '.safetensors')


class HubUnreachableError(InputError):
    """A download failed because of the network, not because of the model name."""


def read_weights(path: str | Path, *, mmap: bool = False) -> dict[str, Any]:
    """Read a PyTorch file onto the CPU with `weights_only`. `mmap` memory-maps its tensors."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f'{path}: no such file')
    try:
        contents = torch.load(path, map_location='cpu', weights_only=True, mmap=mmap)
    except PermissionError:
        raise
    except Exception as error:  # a corrupt file can raise any exception
        reason = 'the file is truncated, corrupt or not a PyTorch file'
        # PyTorch names the rejected global only in its message.
        match = re.search(r'GLOBAL (\S+)', str(error))
        if match and isinstance(error, pickle.UnpicklingError):
            reason = f'the file references {match[1]}, which is not plain data and could run code'
        raise InputError(f'{path}: {reason}') from error
    if not isinstance(contents, dict):
        raise InputError(f'{path}: the file contains no weights')
    return contents


def read_state_dict(path: Path) -> StateDict:
    """Read the tensors of a third-party safetensors or PyTorch file."""
    if path.suffix == '.safetensors':
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f'{path}: the file is corrupt ({error})') from None
    # DETR's training script saves its command-line arguments in its checkpoints.
    with torch.serialization.safe_globals([argparse.Namespace]):
        contents = read_weights(path)
    return contents.get('model', contents)


def describe_state_mismatch(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]
) -> str | None:
    """Describe how the keys or shapes of two state dicts differ, or return None if they match."""
    keys_by_problem = {
        'missing': [key for key in expected if key not in actual],
        'unexpected': [key for key in actual if key not in expected],
        'of a different shape': [
            key
            for key in expected
            if key in actual and getattr(actual[key], 'shape', None) != expected[key].shape
        ],
    }
    for problem, keys in keys_by_problem.items():
        if keys:
            return f'{len(keys)} tensors are {problem}, such as {keys[0]}'
    return None


def load_state_dict_strict(model: nn.Module, state_dict: StateDict, source: str | Path) -> None:
    """Load `state_dict`, or raise an `InputError` that names `source`. MMEngine only warns."""
    if mismatch := describe_state_mismatch(model.state_dict(), state_dict):
        raise InputError(f'{source}: the weights do not fit the model of the config: {mismatch}')
    model.load_state_dict(state_dict)


def load_pretrained_state(
    module: nn.Module, state_dict: StateDict, source: str, name: str, exclude: tuple[str, ...] = ()
) -> None:
    """Initialize `module` from pretrained tensors, and log it.

    Args:
        module: A tower or a submodule of one.
        state_dict: Must hold exactly the module's tensors, apart from BatchNorm's step counters.
        source: The hub name or path of the weights, for messages.
        name: The name of the module in messages, such as 'image tower'.
        exclude: Key prefixes of the tensors that are initialized elsewhere.
    """
    expected, actual = (
        {
            key: tensor
            for key, tensor in state.items()
            if not key.startswith(exclude) and not key.endswith('num_batches_tracked')
        }
        for state in (module.state_dict(), state_dict)
    )
    if mismatch := describe_state_mismatch(expected, actual):
        raise InputError(
            f'{source}: the weights do not fit the {name}: {mismatch}; check its architecture'
        )
    module.load_state_dict(actual, strict=False)
    print_log(f'{name}: loaded {len(actual)} tensors from {source}', logger='current')


def is_hub_name(source: str) -> bool:
    """Return whether `source` has the form of a Hugging Face hub name and is not a local path."""
    match = re.fullmatch(r'(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}', source)
    return bool(match) and not source.endswith(_WEIGHTS_SUFFIXES) and not Path(source).exists()


def locate_weights(source: str, revision: str | None = None) -> Path:
    """Return the weights file of a path or a hub name. A cached `revision` needs no network."""
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in _HUB_FILE_NAMES)):
        if candidate.is_file():
            return candidate
    if path.suffix in _WEIGHTS_SUFFIXES:
        raise InputError(f'{source}: no such file of pretrained weights')
    with translate_hub_errors(source):
        if revision and (cached_path := _find_cached_weights(source, revision)):
            return cached_path
        for name in () if path.is_dir() else _HUB_FILE_NAMES:
            try:
                return _download_file(source, name, revision)
            except RemoteEntryNotFoundError:
                continue
            except LocalEntryNotFoundError:  # offline, but the other format may be cached
                if cached_path := _find_cached_weights(source, revision):
                    return cached_path
                raise
    raise InputError(f'{source}: there is no {" or ".join(_HUB_FILE_NAMES)}')


def _find_cached_weights(source: str, revision: str | None) -> Path | None:
    for name in _HUB_FILE_NAMES:
        if isinstance(path := hub.try_to_load_from_cache(source, name, revision=revision), str):
            return Path(path)
    return None


def _download_file(source: str, name: str, revision: str | None) -> Path:
    if not hub.try_to_load_from_cache(source, name, revision=revision):
        with suppress(Exception):  # the download repeats the request and reports its error
            metadata = hub.get_hf_file_metadata(hub.hf_hub_url(source, name, revision=revision))
            size = f'{(metadata.size or 0) / 1e6:,.0f} MB'
            _LOGGER.warning(f'downloading {source} ({size}) once from the Hugging Face hub')
    hub.utils.enable_progress_bars()
    return Path(hub.hf_hub_download(source, name, revision=revision))


@contextmanager
def translate_hub_errors(source: str) -> Iterator[None]:
    """Convert failures to load `source` to `InputError`, and mute load reports and retry logs."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    retry_logger = logging.getLogger('huggingface_hub.utils._http')
    retry_level = retry_logger.level
    retry_logger.setLevel(logging.ERROR)
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each file format's reader has its own exception types
        raise _convert_hub_error(source, error) from error
    finally:
        retry_logger.setLevel(retry_level)
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bar:
            transformers_logging.enable_progress_bar()


def _convert_hub_error(source: str, error: Exception) -> InputError:
    reason = ' '.join(str(error).split())[:_MAX_REASON_CHARS] or type(error).__name__
    if Path(source).expanduser().is_dir():
        return InputError(f'{source}: a file of this model is damaged or missing ({reason})')
    if not is_hub_name(source):
        return InputError(f'{source}: neither a model directory nor a Hugging Face hub name')
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    responses = [cause.response for cause in chain if isinstance(cause, HfHubHTTPError)]
    if any(response.status_code < HTTPStatus.TOO_MANY_REQUESTS for response in responses):
        return InputError(
            f'{source}: not a local model, and not available from the Hugging Face hub ({reason})'
        )
    cache_directory = hub_constants.HF_HUB_CACHE
    network_errors = LocalEntryNotFoundError, HfHubHTTPError, ConnectionError, TimeoutError
    if any(
        isinstance(cause, network_errors) or type(cause).__module__.startswith('httpx')
        for cause in chain
    ):
        is_offline = hub_constants.HF_HUB_OFFLINE
        reason = 'HF_HUB_OFFLINE is set' if is_offline else 'the hub cannot be reached'
        return HubUnreachableError(
            f'no network: {source} must be fetched once from the Hugging Face hub, but {reason}; '
            f'run this again online, or copy that model into the cache {cache_directory}'
        )
    return InputError(f'{source}: the cached copy in {cache_directory} cannot be read ({reason})')

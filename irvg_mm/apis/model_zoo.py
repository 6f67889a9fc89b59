"""Locates, downloads and loads a model, given its path, its model zoo name or its URL."""

import re
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import torch
import yaml
from mmdet.registry import MODELS
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from tqdm import tqdm

import irvg_mm.datasets  # noqa: F401  (registers the transforms that a model spec refers to)
from irvg_mm.apis.config import PROJECT_ROOT, convert_config_errors, load_config
from irvg_mm.checkpoint.io import (
    compute_file_sha256,
    parse_hash_prefix,
    read_model_file,
    resolve_state_dict,
)
from irvg_mm.checkpoint.spec import (
    build_from_spec,
    check_spec_compatibility,
    create_spec,
    restore_presence_threshold,
    restore_scripts,
)
from irvg_mm.deployment.manifest import is_export, list_export_files
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.weights import load_state_dict_strict
from irvg_mm.utils.fileio import write_path_atomically

HASH_PREFIX_LENGTH = 8  # hexadecimal digits of the SHA-256 in a published file's name

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


class LoadedModel(NamedTuple):
    """A model in eval mode and its test pipeline."""

    model: IRVG
    pipeline: Compose


def load_model(model: str | Path, weights: str | Path | None = None) -> LoadedModel:
    """Load `model`, a file, zoo name or URL. If `weights` is one of those, `model` is a config."""
    return load_model_with_spec(model, weights)[0]


def load_model_with_spec(
    model: str | Path, weights: str | Path | None = None
) -> tuple[LoadedModel, dict[str, Any]]:
    """Like `load_model`, but also return the spec that the model was built from."""
    if weights is None and Path(model).suffix == '.py':
        raise InputError(f'{model}: a config holds no weights; pass a checkpoint')
    source = str(weights or model)
    checkpoint = read_model_file(locate_model(source))
    spec = stored_spec = checkpoint['meta'].get('spec')
    if weights is None:
        detector, pipeline = build_from_spec(spec, source)
    else:
        config = load_config(model)
        with DefaultScope.overwrite_default_scope('mmdet'), convert_config_errors(config):
            detector = MODELS.build(config.model)
            restore_scripts(detector, stored_spec)
            spec = create_spec(detector, config)
            pipeline = Compose(spec['pipeline'])
        check_spec_compatibility(detector, config, stored_spec, source)
        restore_presence_threshold(detector, config, stored_spec)
    load_state_dict_strict(detector, resolve_state_dict(detector, checkpoint, source), source)
    detector.eval()
    return LoadedModel(detector, pipeline), spec


def locate_model(source: str | Path) -> Path:
    """Return the local file of a path, zoo name or URL. Downloads go to PyTorch's hub cache."""
    name = str(source)
    if is_url(name):
        return _download_model(name)
    if (path := Path(name).expanduser()).is_file():
        if path.name in list_export_files(path.parent):
            raise InputError(f'{name}: this file belongs to an export; pass its directory')
        return path
    entries = {entry['Name']: entry for entry in iter_zoo_entries()}
    if name not in entries:
        if is_export(path):
            raise InputError(f'{name}: an export only predicts; pass the model it was made from')
        if path.is_dir():
            raise InputError(f'{name}: this directory is not an export; pass a model file')
        if path.name != name or path.suffix in ('.pth', '.pt'):
            raise InputError(f'{name}: no such file')
        available_names = ', '.join(key for key, entry in entries.items() if entry.get('Weights'))
        raise InputError(
            f'{name}: no such file, and no such model in the zoo, which has '
            + (available_names or 'no weights yet')
        )
    entry = entries[name]
    if not (weights := entry.get('Weights')):
        raise InputError(f'{name}: the zoo has no weights for it; train {entry.get("Config")}')
    if is_url(weights):
        return _download_model(weights, entry.get('SHA256'))
    return PROJECT_ROOT / weights


def is_url(source: str) -> bool:
    """Return whether `source` is an HTTP or HTTPS URL."""
    return source.lower().startswith(('http://', 'https://'))


def iter_zoo_entries() -> Iterator[dict[str, Any]]:
    """Yield the model entries of every metafile that model-index.yml imports."""
    for relative_path in read_metafile(PROJECT_ROOT / 'model-index.yml').get('Import', ()):
        yield from read_metafile(PROJECT_ROOT / relative_path).get('Models') or ()


def read_metafile(path: Path) -> dict[str, Any]:
    """Read and validate the OpenMMLab metafile at `path`."""
    try:
        contents = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f'{path}: not valid YAML: {" ".join(str(error).split())}') from None
    models = (contents.get('Models') or []) if isinstance(contents, dict) else None
    if not isinstance(models, list) or not all(map(_is_named_entry, models)):
        raise InputError(f'{path}: not a metafile: Models must be a list of entries with a Name')
    return contents


def _is_named_entry(entry: object) -> bool:
    return isinstance(entry, dict) and 'Name' in entry


def _download_model(url: str, sha256: str | None = None) -> Path:
    try:
        url_parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f'{url}: not a valid URL: {error}') from None
    file_name = re.sub(r'[^\w.+-]', '_', unquote(url_parts.path.rpartition('/')[2]))
    if not sha256 and url_parts.fragment.startswith('sha256='):
        sha256 = url_parts.fragment.removeprefix('sha256=')
    expected_hash = str(sha256 or parse_hash_prefix(file_name)).lower()
    if not re.fullmatch('[0-9a-f]{8,64}', expected_hash):
        raise InputError(
            f'{url}: there is no hash to check the download against; the name must end in '
            '-<8 hex digits>.pth, or the URL in #sha256=<hex digits>'
        )
    if not parse_hash_prefix(file_name):  # avoids collisions between files named model.pth
        file_name = f'{file_name.removesuffix(".pth")}-{expected_hash[:HASH_PREFIX_LENGTH]}.pth'
    path = Path(torch.hub.get_dir(), 'checkpoints', file_name)
    if path.is_file() and compute_file_sha256(path).startswith(expected_hash):
        return path
    with write_path_atomically(path) as temporary_path:
        with temporary_path.open('wb') as file:
            file.writelines(_stream_response(url))
        if not (actual_hash := compute_file_sha256(temporary_path)).startswith(expected_hash):
            raise InputError(
                f'{url}: the download was altered or corrupted: its SHA-256 starts with '
                f'{actual_hash[: len(expected_hash)]}, expected {expected_hash}'
            )
    return path


def _stream_response(url: str) -> Iterator[bytes]:
    """Unlike `torch.hub.download_url_to_file`, this has a timeout and detects truncation."""
    try:
        with (
            urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            tqdm(total=response.length, unit='B', unit_scale=True, disable=None) as progress_bar,
        ):
            while chunk := response.read(_CHUNK_BYTES):
                progress_bar.update(len(chunk))
                yield chunk
            missing_byte_count = response.length
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f'{url}: cannot download: {getattr(error, "reason", error)}') from error
    if missing_byte_count:
        raise InputError(f'{url}: truncated response, {missing_byte_count} bytes missing')

"""Reading model files, and the format of published files.

A published file holds `meta`, `state_dict` and `digest`, the SHA-256 of the other two. In `meta`,
`spec` describes the model, `finetuned_from` lists the models that it was fine-tuned from, and
`omitted_towers` maps each omitted tower to its weights on the Hugging Face hub.
"""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from irvg_mm.checkpoint.migration import check_format_version, migrate_checkpoint, migrate_meta
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.weights import (
    HubUnreachableError,
    StateDict,
    is_hub_name,
    locate_weights,
    read_weights,
)

_get_hub_fields = itemgetter('name', 'revision', 'sha256')


def parse_hash_prefix(file_name: str) -> str | None:
    """Return the SHA-256 prefix in a name such as `model-1a2b3c4d.pth`, or None."""
    match = re.search(r'-([0-9a-f]{8,64})\.pth$', file_name)
    return match[1] if match else None


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file `path`."""
    with path.open('rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def serialize_published_model(meta: dict[str, Any], state_dict: StateDict) -> bytes:
    """Return the contents of a published file with `meta` and `state_dict`."""
    # A view would be saved with its whole storage.
    tensors = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        for key, tensor in state_dict.items()
    }
    meta = {'omitted_towers': {}} | meta
    digest, buffer = _compute_digest(tensors, meta), io.BytesIO()
    torch.save({'meta': meta, 'state_dict': tensors, 'digest': digest}, buffer)
    return buffer.getvalue()


def read_model_file(path: str | Path) -> dict[str, Any]:
    """Read and verify a checkpoint, a published file or a bare state dict.

    The result always has the keys `meta`, in the current format, and `state_dict`. Tensor names
    depend on the model's classes, so `resolve_checkpoint` migrates them.
    """
    path = Path(path).expanduser()
    checkpoint = read_weights(path, mmap=path.is_file() and zipfile.is_zipfile(path))
    if not checkpoint.keys() & {'state_dict', 'meta', 'digest'}:
        checkpoint = {'state_dict': checkpoint}
    meta, state_dict = checkpoint.setdefault('meta', {}), checkpoint.get('state_dict')
    if not (isinstance(meta, dict) and isinstance(state_dict, dict)) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in state_dict.items()
    ):
        raise InputError(f'{path}: the file is corrupt or contains no state dict')
    meta = migrate_meta(meta)
    is_published = 'digest' in checkpoint or 'omitted_towers' in meta
    if is_published or meta.get('spec'):
        check_format_version(meta.get('spec'), str(path))
    if is_published:  # a checkpoint's name may end in a date of eight digits, which is no hash
        _verify_checksum(path, checkpoint)  # the digest covers the stored names
    return checkpoint | {'meta': meta}


def _verify_checksum(path: Path, checkpoint: dict[str, Any]) -> None:
    if expected := parse_hash_prefix(path.name):
        if not (actual := compute_file_sha256(path)).startswith(expected):
            raise InputError(
                f'{path}: the file was altered, corrupted or misnamed: its SHA-256 starts with '
                f'{actual[: len(expected)]}, but its name has {expected}'
            )
        return
    try:
        digest = _compute_digest(checkpoint['state_dict'], checkpoint['meta'])
    except (TypeError, ValueError, RuntimeError):  # unhashable contents, so the file was altered
        digest = None
    if digest is None or digest != checkpoint.get('digest'):
        raise InputError(
            f'{path}: the file was altered or corrupted: its contents do not match its digest'
        )


def resolve_checkpoint(
    model: IRVG, checkpoint: Mapping[str, Any], source: str | Path
) -> dict[str, Any]:
    """Return `checkpoint` with its omitted towers downloaded, and its tensors renamed for `model`.

    `source` is the file name for error messages.
    """
    state_dict = checkpoint['state_dict'] | _read_omitted_towers(model, checkpoint['meta'], source)
    resolved = {**checkpoint, 'state_dict': state_dict}
    migrate_checkpoint(resolved, model)
    return resolved


def resolve_state_dict(model: IRVG, checkpoint: Mapping[str, Any], source: str | Path) -> StateDict:
    """Return the state dict of `resolve_checkpoint`."""
    return resolve_checkpoint(model, checkpoint, source)['state_dict']


def _read_omitted_towers(model: IRVG, meta: Mapping[str, Any], source: str | Path) -> StateDict:
    state_dict: StateDict = {}
    try:
        omitted_towers = [
            (path, _find_tower(model, path), [*entry['tensors']], _get_hub_fields(entry))
            for path, entry in meta.get('omitted_towers', {}).items()
        ]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f'{source}: the "omitted_towers" metadata is invalid') from None
    for tower_path, (tower, prefix), keys, (hub_name, revision, sha256) in omitted_towers:
        context = f'{source}: the file omits its {tower_path} tower'
        if not (is_hub_name(str(hub_name)) and re.fullmatch('[0-9a-f]{40}', str(revision))):
            raise InputError(f'{context}, and {hub_name!r:.80} is not a pinned hub model')
        if not hasattr(tower, 'read_pretrained'):
            raise InputError(f'{context}, and {type(tower).__name__} cannot read {hub_name}')
        try:
            tensors = tower.read_pretrained(locate_weights(hub_name, revision))
        except HubUnreachableError:
            raise
        except InputError as error:
            raise InputError(f'{context}: {error}') from error
        tensors = {key: tensors[key] for key in map(str, keys) if key in tensors}
        if _compute_digest(tensors) != sha256:
            raise InputError(f'{context}, and the weights of {hub_name} have a different SHA-256')
        state_dict |= {prefix + key: tensor for key, tensor in tensors.items()}
    return state_dict


def omit_tower(
    model: IRVG, tower_path: str, hub_name: str, state_dict: StateDict
) -> dict[str, Any] | None:
    """Remove a tower from `state_dict` if its weights equal those of `hub_name`.

    Returns:
        The entry for `tower_path` in `meta['omitted_towers']`, or None if nothing was removed.
    """
    tower, prefix = _find_tower(model, tower_path)
    if not (is_hub_name(hub_name) and hasattr(tower, 'read_pretrained')):
        return None
    path = locate_weights(hub_name, tower.revision)
    hub_state = tower.read_pretrained(path)
    tensors = {key: tensor for key, tensor in hub_state.items() if prefix + key in state_dict}
    is_unchanged = all(state_dict[prefix + key].equal(tensors[key].float()) for key in tensors)
    if not (tensors and is_unchanged):
        return None
    for key in tensors:
        del state_dict[prefix + key]
    revision = path.parent.name  # the hub cache has one directory per commit
    sha256 = _compute_digest(tensors)
    return {'name': hub_name, 'revision': revision, 'tensors': list(tensors), 'sha256': sha256}


def _find_tower(model: IRVG, tower_path: str) -> tuple[Any, str]:
    """Return the tower at a path such as 'text' or 'image.describer', and its key prefix."""
    name, _, inner_name = tower_path.partition('.')
    tower = model.towers[name].get_submodule(inner_name)
    return tower, next(f'{key}.' for key, module in model.named_modules() if module is tower)


def _compute_digest(state_dict: StateDict, meta: dict[str, Any] | None = None) -> str:
    digest = hashlib.sha256(json.dumps(meta).encode())
    for key, tensor in sorted(state_dict.items()):
        digest.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

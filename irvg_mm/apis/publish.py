"""Conversion of a checkpoint to a published file, with a model card and a metafile entry."""

import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from mmengine.config import Config
from torch import Tensor

from irvg_mm import __version__
from irvg_mm.apis.config import iter_config_inputs
from irvg_mm.apis.model_card import (
    DatasetEvaluation,
    Publication,
    build_metafile_entry,
    evaluate_model_file,
    render_model_card,
)
from irvg_mm.apis.model_zoo import HASH_PREFIX_LENGTH, locate_model, read_metafile
from irvg_mm.checkpoint.io import (
    omit_tower,
    read_model_file,
    resolve_state_dict,
    serialize_published_model,
)
from irvg_mm.checkpoint.spec import build_from_spec
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.weights import StateDict, is_hub_name, load_state_dict_strict
from irvg_mm.records.io import iter_input_paths
from irvg_mm.utils.fileio import (
    CHECKSUM_PLACEHOLDER,
    OutputFile,
    atomic_write,
    embed_checksum,
    has_embedded_checksum,
    make_deterministic_output,
    validate_output_paths,
)


def publish_model(
    checkpoint: str | Path,
    output: str | Path | None = None,
    *,
    tests: Sequence[str | Path] = (),
    image_root: str | Path | None = None,
    config: Config | None = None,
    notes: str | Path | None = None,
    leave_out_frozen: bool = False,
    fp16: bool = False,
    center_scores: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> Publication:
    """Write `NAME-<hash>.pth`, `NAME.md` and `metafile.yml`, or nothing if evaluation fails.

    Args:
        checkpoint: A file, a zoo name or a URL.
        output: `DIRECTORY/NAME.pth`, or a directory. By default, the checkpoint's directory gives
            both; a zoo name or a URL gives the name, in the working directory.
        tests: Records files to evaluate the published file on.
        image_root: The base directory of the image paths in `tests`.
        config: Also evaluate on this config's test set.
        notes: A Markdown file to append to the model card.
        leave_out_frozen: Reference, instead of storing, the towers that equal their hub weights.
        fp16: Store matrices in half precision.
        center_scores: Shift the presence logit so that the threshold becomes 0.5.
        device: The device to evaluate on.
        overwrite: Replace output files that irvg_mm did not write.
    """
    checkpoint_path, source = locate_model(checkpoint), str(checkpoint)
    directory, model_name = _resolve_output(checkpoint, output)
    card_path, metafile_path = directory / f'{model_name}.md', directory / 'metafile.yml'

    def iter_inputs() -> Iterator[str | Path | None]:
        yield from (checkpoint_path, notes)
        for records_path in tests:
            yield from iter_input_paths(records_path, image_root)
        yield from iter_config_inputs(config, 'test') if config else ()

    outputs = (
        OutputFile(card_path, has_embedded_checksum),
        OutputFile(metafile_path, partial(_can_update_metafile, name=model_name)),
    )
    validate_output_paths(outputs, iter_inputs(), overwrite)
    if metafile_path.exists():
        read_metafile(metafile_path)  # fail before the slow evaluation
    notes_text = _read_notes(Path(notes)) if notes else ''

    contents = read_model_file(checkpoint_path)
    spec = contents['meta'].get('spec')
    model, _ = build_from_spec(spec, source)
    load_state_dict_strict(model, resolve_state_dict(model, contents, source), source)
    if center_scores:
        _center_scores(model, spec['model'], source)
    state_dict = dict(model.state_dict())
    if invalid_keys := [key for key, tensor in state_dict.items() if not tensor.isfinite().all()]:
        raise InputError(f'{source}: {invalid_keys[0]} contains NaN or infinite values')
    meta = {
        'spec': _strip_local_paths(spec, source),
        'finetuned_from': [
            _get_public_name(str(ancestor))
            for ancestor in contents['meta'].get('finetuned_from', ())
        ],
        'omitted_towers': {},
        'written_by': __version__,
    }
    if leave_out_frozen:
        meta['omitted_towers'] = _omit_frozen_towers(model, spec, state_dict, source)
    if fp16:
        state_dict = {key: _convert_to_fp16(tensor) for key, tensor in state_dict.items()}
    model_bytes = serialize_published_model(meta, state_dict)
    sha256 = hashlib.sha256(model_bytes).hexdigest()
    model_path = directory / f'{model_name}-{sha256[:HASH_PREFIX_LENGTH]}.pth'
    # Republishing a published file reproduces it exactly, so it may be its own output.
    model_output = make_deterministic_output(model_path, lambda: model_bytes)
    validate_output_paths([model_output], (), overwrite)

    evaluations: list[DatasetEvaluation] = []
    if tests or config is not None:
        with TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, model_path.name)
            temporary_path.write_bytes(model_bytes)
            evaluations = evaluate_model_file(
                temporary_path, tests=tests, image_root=image_root, config=config, device=device
            )
    publication = Publication(
        name=model_name,
        path=model_path,
        sha256=sha256,
        size_bytes=len(model_bytes),
        meta=meta,
        predicts_presence=model.judges_presence,
        fp16=fp16,
        evaluations=evaluations,
        validation=contents['meta'].get('validation'),
        notes=notes_text,
    )
    card = f'{render_model_card(publication)}\n<!-- {CHECKSUM_PLACEHOLDER} -->\n'
    card_bytes = embed_checksum(card.encode())
    for output_path, output_bytes in ((model_path, model_bytes), (card_path, card_bytes)):
        with atomic_write(output_path, 'wb') as file:
            file.write(output_bytes)
    _update_metafile(metafile_path, build_metafile_entry(publication))
    return publication


def _resolve_output(checkpoint: str | Path, output: str | Path | None) -> tuple[Path, str]:
    """Return the output directory and the model name."""
    input_path = Path(checkpoint).expanduser()
    if input_path.is_file():
        input_directory, name = input_path.parent, input_path.resolve().parent.name or 'model'
    else:
        input_directory, name = Path(), _get_public_name(str(checkpoint).partition('#')[0])
        name = re.sub(r'(-[0-9a-f]{8,64})?\.pth$', '', name)
    path = Path(output or input_directory).expanduser()
    if not output or path.is_dir() or str(output).endswith(os.sep):
        return path, name
    is_sibling = path.parent.resolve() == input_directory.resolve() and path.name != input_path.name
    if path.is_file() and path.suffix == '.pth' and is_sibling:
        raise InputError(
            f'{checkpoint} and {output} are both models, as when a glob matches two files; pass '
            'one model, and a new name or a directory as the output'
        )
    return path.parent, path.name.removesuffix('.pth')


def _read_notes(path: Path) -> str:
    try:
        return path.read_text(encoding='utf-8-sig')
    except UnicodeDecodeError:
        raise InputError(f'{path}: the notes are not UTF-8 text') from None


def _omit_frozen_towers(
    model: IRVG, spec: dict[str, Any], state_dict: StateDict, source: str
) -> dict[str, Any]:
    """Remove from `state_dict` the towers that equal their hub weights, and return references."""
    options_by_path = {}
    for name, tower in model.towers.items():
        options = options_by_path[name] = spec['model'][f'{name}_encoder']
        for inner_name in tower.inner_towers:
            options_by_path[f'{name}.{inner_name}'] = options.get(inner_name) or {}
    entries = {
        path: entry
        for path, options in options_by_path.items()
        if isinstance(hub_name := options.get('pretrained'), str)
        and (entry := omit_tower(model, path, hub_name, state_dict))
    }
    if not entries:
        raise InputError(
            f'{source}: no tower can be omitted, since none equals its weights on the Hugging Face '
            'hub; publish without --leave-out-frozen'
        )
    return entries


def _center_scores(model: IRVG, model_cfg: dict[str, Any], source: str) -> None:
    threshold = model_cfg['presence_threshold']
    if not 0 < threshold < 1:
        raise InputError(
            f'{source}: presence_threshold is {threshold}; centering needs one between 0 and 1'
        )
    model.shift_presence_logit(-math.log(threshold / (1 - threshold)))
    model_cfg['presence_threshold'] = 0.5


def _convert_to_fp16(tensor: Tensor) -> Tensor:
    """Vectors stay in fp32: they are small, and BatchNorm variances may exceed the fp16 range."""
    if tensor.dtype != torch.float32 or tensor.ndim < 2:
        return tensor
    return half if (half := tensor.half()).isfinite().all() else tensor


def _strip_local_paths(value: object, source: str, key: str | None = None) -> object:
    if isinstance(value, dict):
        return {name: _strip_local_paths(item, source, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_strip_local_paths(item, source, key) for item in value)
    if isinstance(value, str) and key in ('pretrained', 'lexicon'):
        return _get_public_name(value)
    if isinstance(value, str) and Path(value).is_absolute() and len(value) > 1:
        raise InputError(f'{source}: option {key} is {value}; absolute paths cannot be published')
    return value


def _get_public_name(source: str) -> str:
    """Return a hub name unchanged, or the file name of a path or a URL, which may hold a token."""
    if is_hub_name(source):
        return source
    return Path(source.partition('?')[0] if '://' in source else source).name


def _can_update_metafile(path: Path, name: str) -> bool:
    """Return False if rewriting would lose comments, or manually entered results of `name`."""
    contents = read_metafile(path)
    has_comments = path.read_bytes().count(b'#') > yaml.safe_dump(contents).count('#')
    has_manual_entry = any(
        entry['Name'] == name and entry.keys() & {'Results', 'Weights'} and 'SHA256' not in entry
        for entry in contents.get('Models') or ()
    )
    return not (has_comments or has_manual_entry)


def _update_metafile(path: Path, entry: dict[str, Any]) -> None:
    contents = read_metafile(path) if path.exists() else {}
    models = contents['Models'] = contents.get('Models') or []
    if existing_entry := next((model for model in models if model['Name'] == entry['Name']), None):
        existing_entry.pop('Results', None)  # they belong to the previous weights
        collection = existing_entry.get('In Collection', entry['In Collection'])
        existing_entry.update(entry | {'In Collection': collection})
    else:
        models.append(entry)
    with atomic_write(path) as file:
        yaml.safe_dump(contents, file, sort_keys=False, allow_unicode=True)

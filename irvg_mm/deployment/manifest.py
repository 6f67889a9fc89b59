"""The files of an export: two ONNX graphs, and a JSON manifest for pre- and post-processing."""

import hashlib
import json
from pathlib import Path
from types import UnionType
from typing import Any

from irvg_mm import __version__
from irvg_mm.checkpoint.migration import check_format_version
from irvg_mm.errors import InputError
from irvg_mm.models.detectors.irvg import IRVG
from irvg_mm.records.metrics import check_threshold
from irvg_mm.utils.fileio import (
    CHECKSUM_PLACEHOLDER,
    OutputFile,
    embed_checksum,
    has_embedded_checksum,
)

_FORMAT_NAME = 'irvg_mm ONNX export'
FORMAT_VERSION = 2
MANIFEST_FILE = 'export.json'
IMAGE_GRAPH_FILE = 'image.onnx'
EXPRESSION_GRAPH_FILE = 'expression.onnx'
EXPORT_FILES = MANIFEST_FILE, IMAGE_GRAPH_FILE, EXPRESSION_GRAPH_FILE

_FIELD_TYPES: dict[str, type | UnionType] = {
    'sha256': dict,  # the checksum of each graph, by file name
    'presence_threshold': int | float,  # the minimum score of a present target
    'judges_presence': bool,  # False for a model that predicts every target as present
    'data_preprocessor': dict,  # the config of a `GroundingDataPreprocessor`
    'pipeline': list,  # the configs of the test transforms
    'tokenizer': dict,  # in the JSON format of the `tokenizers` library
}


def is_export(path: str | Path) -> bool:
    """Return whether `path` is a directory that contains a manifest file."""
    return (Path(path).expanduser() / MANIFEST_FILE).is_file()


def list_export_files(directory: Path) -> tuple[str, ...]:
    """Return `EXPORT_FILES` if `irvg export` wrote the manifest in `directory`, else ()."""
    try:
        _parse_manifest(directory / MANIFEST_FILE)
    except InputError:
        return ()
    return EXPORT_FILES


def list_export_outputs(directory: Path) -> list[OutputFile]:
    """Describe the files of an export in `directory`, for `validate_output_paths`."""

    def is_unchanged_graph(path: Path) -> bool:
        try:
            read_graph(path, read_manifest(directory))
        except InputError:
            return False
        return True

    return [
        OutputFile(directory / MANIFEST_FILE, has_embedded_checksum),
        OutputFile(directory / IMAGE_GRAPH_FILE, is_unchanged_graph),
        OutputFile(directory / EXPRESSION_GRAPH_FILE, is_unchanged_graph),
    ]


def write_export(
    directory: Path, model: IRVG, spec: dict[str, Any], graphs: dict[str, bytes]
) -> None:
    """Write `graphs`, keyed by file name, and the manifest of `model` to `directory`.

    `spec`, the result of `create_spec`, provides the preprocessor's config and the test pipeline.
    """
    preprocessor = model.data_preprocessor
    # Default values are written too, for readers in other languages.
    preprocessor_options = {
        'bucket_step': preprocessor.bucket_step,
        'decode_side': preprocessor.decode_side,
        'stretch_to': preprocessor.stretch_to,
        'mean': preprocessor.mean.tolist(),
        'std': preprocessor.std.tolist(),
    }
    manifest = {
        'format': _FORMAT_NAME,
        'format_version': FORMAT_VERSION,
        'written_by': __version__,
        'sha256': {name: hashlib.sha256(graph).hexdigest() for name, graph in graphs.items()},
        'presence_threshold': model.presence_threshold,
        'judges_presence': model.judges_presence,
        'data_preprocessor': spec['model']['data_preprocessor'] | preprocessor_options,
        'pipeline': spec['pipeline'],
        'tokenizer': json.loads(preprocessor.tokenizer.to_str()),
        'checksum': CHECKSUM_PLACEHOLDER,
    }
    try:
        text = json.dumps(manifest, indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the model's test pipeline is not JSON serializable: {error}") from None
    for name, contents in (graphs | {MANIFEST_FILE: embed_checksum(f'{text}\n'.encode())}).items():
        (directory / name).write_bytes(contents)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read and validate the manifest in `directory`, which has the keys of `_FIELD_TYPES`."""
    path = directory / MANIFEST_FILE
    manifest = _parse_manifest(path)
    check_format_version(manifest, str(path), FORMAT_VERSION)
    for key, expected_type in _FIELD_TYPES.items():
        if not isinstance(manifest.get(key), expected_type):
            raise InputError(f'{path}: {key} is missing or invalid')
    check_threshold(manifest['presence_threshold'], f'{path}: presence_threshold')
    return manifest


def read_graph(path: Path, manifest: dict[str, Any]) -> bytes:
    """Read the ONNX file at `path`, and verify it against its checksum in `manifest`."""
    contents = _read_regular_file(path)
    if hashlib.sha256(contents).hexdigest() != manifest['sha256'].get(path.name):
        raise InputError(
            f'{path}: SHA-256 mismatch with {MANIFEST_FILE}; the file is corrupt, '
            'or belongs to another export'
        )
    return contents


def _parse_manifest(path: Path) -> dict[str, Any]:
    contents = _read_regular_file(path)
    try:
        manifest = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path}: not valid JSON: {error}') from None
    if not isinstance(manifest, dict) or manifest.get('format') != _FORMAT_NAME:
        raise InputError(f'{path}: the file was not written by irvg export')
    return manifest


def _read_regular_file(path: Path) -> bytes:
    if not path.is_file():  # Reading a symlink to a device file might never finish.
        raise InputError(f'{path}: no such file; an export requires {", ".join(EXPORT_FILES)}')
    return path.read_bytes()

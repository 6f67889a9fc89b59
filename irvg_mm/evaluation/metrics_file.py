"""`metrics.json`: the latest test metrics, with the checkpoint and the data that produced them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from irvg_mm.checkpoint.io import compute_file_sha256
from irvg_mm.utils.fileio import (
    CHECKSUM_PLACEHOLDER,
    OutputFile,
    atomic_write,
    embed_checksum,
    has_embedded_checksum,
)

_FILENAME = 'metrics.json'
_ARCHIVE_NAME = 'earlier_metrics'


def make_metrics_output(directory: str | Path) -> OutputFile:
    """Describe `metrics.json` in `directory`, for `validate_output_paths`."""
    return OutputFile(Path(directory, _FILENAME), has_embedded_checksum)


def archive_metrics(directory: str | Path) -> None:
    """Move `metrics.json` in `directory` to the archive, so that it cannot appear current."""
    path, archive = Path(directory, _FILENAME), Path(directory, _ARCHIVE_NAME)
    with suppress(FileNotFoundError, NotADirectoryError):  # absent, or moved by another rank
        modified_time = datetime.fromtimestamp(path.stat().st_mtime)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        archive.mkdir(exist_ok=True)
        path.rename(archive / f'{modified_time:%Y%m%d_%H%M%S}_{digest[:8]}.json')


def write_metrics(
    directory: str | Path,
    metrics: Mapping[str, object],
    checkpoint: Path,
    dataset_summary: Mapping[str, object],
) -> None:
    """Write `metrics` to `directory`, with the hash of `checkpoint` and the `dataset_summary`."""
    provenance = {
        'checkpoint': str(checkpoint),
        'checkpoint_sha256': compute_file_sha256(checkpoint),
        'data': dataset_summary,
        'time': datetime.now().astimezone().isoformat(timespec='seconds'),
        'mark': CHECKSUM_PLACEHOLDER,
    }
    with atomic_write(Path(directory, _FILENAME), 'wb') as file:
        file.write(embed_checksum(json.dumps({**metrics, **provenance}, indent=2).encode() + b'\n'))
        archive_metrics(directory)  # a concurrent test may have finished in the meantime

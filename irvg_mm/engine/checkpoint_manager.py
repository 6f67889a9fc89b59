"""Saving, rotation and recovery of the checkpoints in a work directory."""

import copy
import errno
import fcntl
import logging
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from mmengine.config import Config
from mmengine.logging import print_log

from irvg_mm.checkpoint.migration import migrate_meta
from irvg_mm.compat import dump_config, list_config_files
from irvg_mm.engine.dataset_summary import get_saved_digest
from irvg_mm.errors import InputError
from irvg_mm.evaluation.metrics_file import make_metrics_output
from irvg_mm.models.utils.weights import read_weights
from irvg_mm.utils.fileio import (
    OutputFile,
    atomic_write,
    is_same_file,
    matches_checksum_file,
    validate_output_paths,
    write_checksum_file,
    write_path_atomically,
)

_POINTER_NAME = 'last_checkpoint'  # a text file that contains the latest checkpoint's path
_MAX_PATH_BYTES = 4096
_MAX_LOGGED_NAMES = 5
_CHECKPOINT_NAME_PATTERN = re.compile(r'(best_.+_)?(epoch|iter)_\d+\.pth')
# The temporary files of `atomic_path`, which a killed process does not delete.
_TEMPORARY_NAME_PATTERN = re.compile(
    r'\.((epoch|iter)_\d+|best_.+|last_checkpoint)\.[0-9a-f]{12}\.tmp'
)
_PROGRESS_KEYS = ('num_updates', 'epoch', 'batches_done')  # in sort order
_INDEXED_META_KEYS = (*_PROGRESS_KEYS, 'iter', 'run_id', 'best', 'is_interim', 'dataset_summaries')


class BestCheckpoint(NamedTuple):
    """The best `score` of a metric, its file, and the digest of the validation data."""

    score: float | None
    path: Path
    data_digest: str | None


class _CheckpointInfo(NamedTuple):
    path: Path
    meta: dict[str, Any]

    @property
    def is_best(self) -> bool:
        return self.path.name.startswith('best_')

    @property
    def has_original_name(self) -> bool:
        """False for a file that the user has copied or renamed."""
        epoch = self.meta['epoch']
        best_names = [format_best_filename(metric, epoch) for metric in self.meta.get('best', ())]
        regular_names = [f'epoch_{epoch}.pth', f'iter_{self.meta.get("iter")}.pth']
        return self.path.name in (best_names or regular_names)


class ConfigSnapshot:
    """The copy of `config` that a run saves in `work_dir`.

    It is written with the first checkpoint, so a run that fails earlier modifies nothing. It never
    replaces the file of `config` or one of its bases.
    """

    _COMMAND = 'train'

    def __init__(self, config: Config, work_dir: Path) -> None:
        self._config = config
        self.path = work_dir / Path(config.filename or 'config.py').name

    def validate_path(self) -> None:
        """Raise `InputError` if the snapshot would replace a user's file without `overwrite`."""
        if not self._is_source_file(self.path):
            output = OutputFile(self.path, self._is_snapshot)
            validate_output_paths([output], (), bool(self._config.get('overwrite')))

    def find_conflicts(self, *, include_snapshots: bool) -> set[Path]:
        """Return a user's file at `path` and, if `include_snapshots`, all existing snapshots."""
        conflicts = set()
        if self.path.exists() and not self._is_snapshot(self.path):
            conflicts.add(self.path)
        if include_snapshots:
            for path in (self.path, *self.path.parent.glob('*.py')):
                if path.is_file() and matches_checksum_file(path, self._COMMAND):
                    conflicts.add(path)
        return {path for path in conflicts if not self._is_source_file(path)}

    def write(self) -> None:
        """Write the snapshot and its checksum file."""
        if not self._is_source_file(self.path):
            with atomic_write(self.path, 'wb') as file:
                file.write(self._contents)
            write_checksum_file(self.path, self._COMMAND)

    @cached_property
    def _contents(self) -> bytes:
        config = copy.deepcopy(self._config)
        config.pop('overwrite', None)  # applies to one invocation only
        return dump_config(config).encode()

    def _is_snapshot(self, path: Path) -> bool:
        # A process that was killed during `write` leaves the contents without a checksum file.
        return matches_checksum_file(path, self._COMMAND) or path.read_bytes() == self._contents

    def _is_source_file(self, path: Path) -> bool:
        return any(is_same_file(path, source) for source in list_config_files(self._config))


class CheckpointManager:
    """Saves checkpoints atomically, deletes old ones and tracks the best one for each metric.

    It deletes or replaces only the checkpoints of its own run. Any other conflicting file is moved
    to a backup directory, `before_<timestamp>_*`. It locks `work_dir` until `close` is called.

    Args:
        work_dir: The directory of the checkpoints.
        run_id: Identifies the existing checkpoints that belong to this run.
        num_updates: The batch count at which the run resumes. Later checkpoints are backed up.
        timestamp: Names the backup directory.
        max_keep_ckpts: How many regular checkpoints to keep; -1 keeps all.
        protected_paths: Files that must never be deleted, such as `load_from`.
        config_snapshot: Written together with the first checkpoint.

    Attributes:
        best_checkpoints: The best checkpoint so far, by metric name.
    """

    def __init__(
        self,
        work_dir: Path,
        *,
        run_id: str,
        num_updates: int,
        timestamp: str,
        max_keep_ckpts: int = -1,
        protected_paths: Sequence[str] = (),
        config_snapshot: ConfigSnapshot | None = None,
    ) -> None:
        self.work_dir = work_dir
        self.max_keep_ckpts = max_keep_ckpts
        self.best_checkpoints: dict[str, BestCheckpoint] = {}
        self._lock_file = lock_directory(work_dir)
        self._pointer_path = work_dir / _POINTER_NAME
        self._timestamp = timestamp
        self._pending_snapshot = config_snapshot
        self._backup_directory: Path | None = None
        self._regular_paths: list[Path] = []
        self._interim_paths: list[Path] = []
        self._deletable_paths: set[Path] = set()
        self._other_run_paths = set(_list_checkpoint_paths(work_dir))

        self._is_new_run = True
        for checkpoint in _scan_checkpoints(work_dir) if num_updates else ():
            path, meta = checkpoint
            is_from_run = meta.get('run_id') == run_id and meta['num_updates'] <= num_updates
            if is_from_run and checkpoint.has_original_name and not path.is_symlink():
                self._is_new_run = False
                self._register_checkpoint(checkpoint, protected_paths)
        for path in work_dir.glob('.*.tmp'):
            if _TEMPORARY_NAME_PATTERN.fullmatch(path.name):
                path.unlink()

    @staticmethod
    def find_latest(work_dir: Path) -> Path | None:
        """Return the latest resumable checkpoint in `work_dir`, or None if it has no checkpoint."""
        if resumable_checkpoints := [
            info for info in _scan_checkpoints(work_dir) if not info.is_best
        ]:
            return resumable_checkpoints[-1].path
        if _list_checkpoint_paths(work_dir):
            raise InputError(
                f'{work_dir}: none of its checkpoints can be resumed; omit --resume to start a '
                'new run'
            )
        return None

    def save(self, path: Path, write: Callable[[Path], object], *, is_interim: bool) -> None:
        """Save a resumable checkpoint, then delete those that it supersedes.

        Args:
            path: The destination.
            write: Writes the checkpoint to the temporary path that it is given.
            is_interim: Whether the next checkpoint supersedes it, regardless of `max_keep_ckpts`.
        """
        self._write_atomically(path, write)
        with atomic_write(self._pointer_path) as file:
            file.write(str(path))
        obsolete_paths = [known_path for known_path in self._interim_paths if known_path != path]
        self._regular_paths = [
            known_path for known_path in self._regular_paths if known_path != path
        ]
        self._interim_paths = []
        (self._interim_paths if is_interim else self._regular_paths).append(path)
        while 0 < self.max_keep_ckpts < len(self._regular_paths):
            obsolete_paths.append(self._regular_paths.pop(0))
        for obsolete_path in obsolete_paths:
            self._delete(obsolete_path)

    def save_best(self, metric: str, best: BestCheckpoint, write: Callable[[Path], object]) -> None:
        """Save `best.path` with `write`, then delete the previous best checkpoint of `metric`."""
        self._write_atomically(best.path, write)
        self._replace_best(metric, best)

    def close(self) -> None:
        """Release the lock on the work directory."""
        self._lock_file.close()

    def _register_checkpoint(
        self, checkpoint: _CheckpointInfo, protected_paths: Sequence[str]
    ) -> None:
        path, meta = checkpoint
        self._other_run_paths.discard(path)
        if not any(is_same_file(path, protected_path) for protected_path in protected_paths):
            self._deletable_paths.add(path)
        if meta.get('is_interim'):
            self._interim_paths.append(path)
        elif not checkpoint.is_best:
            self._regular_paths.append(path)
        digest = get_saved_digest(meta, 'validation')
        for metric, score in meta.get('best', {}).items():
            self._replace_best(metric, BestCheckpoint(score, path, digest))

    def _replace_best(self, metric: str, best: BestCheckpoint) -> None:
        previous = self.best_checkpoints.get(metric, best)
        self.best_checkpoints[metric] = best
        if previous.path != best.path:
            self._delete(previous.path)

    def _delete(self, path: Path) -> None:
        if path in self._deletable_paths:
            self._deletable_paths.remove(path)
            path.unlink(missing_ok=True)

    def _write_atomically(self, path: Path, write: Callable[[Path], object]) -> None:
        if path.is_symlink() or path.is_dir():  # `atomic_path` would follow the link, or fail
            self._move_to_backup({path})
        with write_path_atomically(path) as temporary_path:
            write(temporary_path)
            # Only after the write has succeeded, so that a failure leaves the directory unchanged.
            self._resolve_conflicts(path)
        self._deletable_paths.add(path)

    def _resolve_conflicts(self, path: Path) -> None:
        """Back up the files that saving to `path` would replace or invalidate."""
        replaces_previous_run = self._is_new_run and bool(self._other_run_paths)
        conflicts = self._other_run_paths | ({path} - self._deletable_paths)
        if not self._has_valid_pointer():
            conflicts.add(self._pointer_path)
        elif replaces_previous_run:
            self._pointer_path.unlink()
        # The previous run's metrics.json names a checkpoint path that this run may reuse.
        metrics_path, is_replaceable = make_metrics_output(self.work_dir)
        if replaces_previous_run and metrics_path.is_file() and is_replaceable(metrics_path):
            conflicts.add(metrics_path)
        if snapshot := self._pending_snapshot:
            conflicts |= snapshot.find_conflicts(include_snapshots=replaces_previous_run)
        self._move_to_backup(conflicts)
        if snapshot:
            snapshot.write()
        self._other_run_paths, self._pending_snapshot = set(), None

    def _has_valid_pointer(self) -> bool:
        """Check that `last_checkpoint` names a checkpoint in this, possibly moved, directory."""
        if self._pointer_path.is_symlink() or not self._pointer_path.is_file():
            return False
        with self._pointer_path.open('rb') as file:
            target = Path(os.fsdecode(file.read(_MAX_PATH_BYTES)))
        is_local = target.parent == self.work_dir or os.path.lexists(self.work_dir / target.name)
        return _has_checkpoint_name(target) and target.is_absolute() and is_local

    def _move_to_backup(self, paths: set[Path]) -> None:
        if not (existing_paths := sorted(filter(os.path.lexists, paths))):
            return
        directory = self._backup_directory
        if directory is None or any(
            os.path.lexists(directory / path.name) for path in existing_paths
        ):
            directory = Path(
                tempfile.mkdtemp(prefix=f'before_{self._timestamp}_', dir=self.work_dir)
            )
            directory.chmod(self.work_dir.stat().st_mode)
            self._backup_directory = directory
        for path in existing_paths:
            with suppress(FileNotFoundError):
                path.rename(directory / path.name)
        names = ', '.join(path.name for path in existing_paths[:_MAX_LOGGED_NAMES])
        names += ', ...' if len(existing_paths) > _MAX_LOGGED_NAMES else ''
        message = f'moved files that conflict with this run to {directory}: {names}'
        print_log(message, logger='current', level=logging.WARNING)


def format_best_filename(metric: str, epoch: int) -> str:
    """Return the file name for a checkpoint of `epoch` that has the best value of `metric`."""
    return f'best_{metric}_epoch_{epoch}.pth'.replace('/', '_')


def read_last_checkpoint_path(work_dir: Path) -> Path:
    """Return the path of the checkpoint that was saved last in `work_dir`."""
    return Path((work_dir / _POINTER_NAME).read_text())


def _has_checkpoint_name(path: Path) -> bool:
    return bool(_CHECKPOINT_NAME_PATTERN.fullmatch(path.name))


def _list_checkpoint_paths(directory: Path) -> list[Path]:
    return list(filter(_has_checkpoint_name, directory.glob('*.pth')))


def _scan_checkpoints(directory: Path) -> list[_CheckpointInfo]:
    """Return the readable checkpoints in `directory`, oldest first."""
    checkpoints = []
    for path in _list_checkpoint_paths(directory):
        try:
            meta = migrate_meta(read_weights(path, mmap=True).get('meta', {}))
        except InputError as error:
            print_log(f'skipping {error}', logger='current', level=logging.WARNING)
            continue
        if 'num_updates' in meta:
            indexed_meta = {key: meta[key] for key in _INDEXED_META_KEYS if key in meta}
            checkpoints.append(_CheckpointInfo(path, indexed_meta))
    return sorted(checkpoints, key=lambda info: [info.meta[key] for key in _PROGRESS_KEYS])


def lock_directory(directory: Path) -> IO[str]:
    """Lock `directory` until the returned file is closed or the process exits."""
    # Not filelock, which truncates an existing file and fails where locks are unsupported.
    file = (directory / '.lock').open('a')
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Other errors come from cluster file systems without lock support.
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(f'{directory}: locked by another run; set --work-dir') from None
    return file

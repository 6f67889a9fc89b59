"""Atomic writes, and the rule for overwriting files.

A command overwrites only its own unmodified output. Any other file requires `overwrite`, and an
input of the command is never overwritten. Outputs are recognized by a checksum, which is embedded
if the format allows comments, and otherwise stored in a hidden checksum file (`.NAME.irvg`).
`validate_output_paths` applies the rule before the work starts, and the atomic writers apply it
again to those paths at the moment of replacement.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from irvg_mm.errors import InputError, IrvgError

_CHECKSUM_PREFIX = 'written by irvg_mm, digest '
_CHECKSUM_LENGTH = 32
_CHECKSUM_PATTERN = re.compile(f'{_CHECKSUM_PREFIX}[0-9a-f]{{{_CHECKSUM_LENGTH}}}'.encode())
CHECKSUM_PLACEHOLDER = _CHECKSUM_PREFIX + '0' * _CHECKSUM_LENGTH

# Storage failures. Any other errno means that the user gave an unwritable path.
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_MAX_SYMLINK_DEPTH = 40
# Hidden files truncate the output's name, to stay within the file name limit of 255 bytes.
_MAX_CHECKSUM_STEM_BYTES = 240
_MAX_TEMPORARY_STEM_CHARS = 50

# The outputs that were validated without `overwrite` and are not written yet, by real path.
_pending_outputs: dict[str, 'OutputFile'] = {}


@contextmanager
def write_path_atomically(path: str | Path) -> Iterator[Path]:
    """Yield an empty temporary file that is renamed to `path` if the block succeeds.

    Its suffix differs from that of `path`, so libraries must be told the format explicitly.
    Symlinks are followed. A stream is yielded directly, since a rename would destroy it.
    """
    output_path = Path(path)
    with _convert_write_errors(path):
        _check_not_directory(path)
        is_stream = is_stream_path(path)
        if not is_stream:
            target = Path(os.path.realpath(path))
            temporary = _create_temporary(target)
    if is_stream:
        with _convert_write_errors(path, scope=output_path):
            yield output_path
        return
    try:
        with _convert_write_errors(path, scope=temporary):
            yield temporary
            _fsync(temporary)
            # As with open(), a new file follows the umask and an existing one keeps its mode.
            with suppress(OSError):
                shutil.copymode(target, temporary)
            with _lock_directory(target.parent):
                if not _release_output(target):
                    # The output may have taken hours to compute, so keep both files.
                    name = temporary.stem.removeprefix('.') + target.suffix
                    raise InputError(
                        f'{path}: the file changed while the command ran, and was kept; '
                        f'the output is in {temporary.rename(target.with_name(name))}'
                    )
                temporary.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    with suppress(OSError):  # Some file systems cannot fsync a directory.
        _fsync(target.parent)


@contextmanager
def atomic_write(path: str | Path, mode: str = 'w') -> Iterator[IO[Any]]:
    """Open `path` for UTF-8 text (`mode` 'w') or bytes ('wb'). On failure it stays unchanged."""
    if mode not in ('w', 'wb'):
        raise ValueError(f"mode must be 'w' or 'wb', not {mode!r}")
    encoding, newline = ('utf-8', '') if mode == 'w' else (None, None)
    with write_path_atomically(path) as temporary:
        # Reopening /dev/stdout would truncate the file that a shell redirected it to.
        descriptor = _find_descriptor(temporary)
        file = temporary if descriptor is None else os.dup(descriptor)
        with open(file, mode, encoding=encoding, newline=newline) as stream:  # noqa: PTH123
            yield stream


@contextmanager
def write_directory_atomically(
    path: str | Path, file_names: Sequence[str], allow_other_files: bool
) -> Iterator[Path]:
    """Yield an empty temporary directory that is renamed to `path` if the block succeeds.

    An existing directory may contain only `file_names` and their checksum files. With
    `allow_other_files`, other files are kept instead, and the new files are moved in one at a time.
    Even if the process is killed, old and new files are never mixed, and the first of `file_names`
    exists only if all others do.
    """
    target = Path(os.path.realpath(path))
    output_names = [*file_names, *map(_get_checksum_name, file_names)]

    def can_replace_target() -> bool:
        if not target.exists():
            return True
        if not target.is_dir():
            raise InputError(f'{path}: cannot write: the path is a file; specify a directory')
        for name in file_names:
            _check_not_directory(Path(path, name))
        other_names = sorted({file.name for file in target.iterdir()}.difference(output_names))
        if other_names and not allow_other_files:
            raise InputError(
                f'{path}: the directory contains {other_names[0]}; specify a new directory, '
                'or pass --overwrite to write alongside its files'
            )
        # A mount point cannot be renamed, and a shell would be left in a deleted working directory.
        is_pinned = target.is_mount() or target.samefile(Path())
        return not (other_names or is_pinned) and os.access(target.parent, os.W_OK)

    with _convert_write_errors(path), _lock_directory(target.parent):
        is_replaceable = can_replace_target()
        temporary = _create_temporary(target if is_replaceable else target / 'new', Path.mkdir)
    try:
        with _convert_write_errors(path, scope=temporary):
            yield temporary
        with _convert_write_errors(path), _lock_directory(target.parent):
            new_names = [name for name in output_names if (temporary / name).exists()]
            for name in new_names:
                _fsync(temporary / name)
            # Check again: the block may have run for minutes.
            if changed_names := [name for name in file_names if not _release_output(target / name)]:
                raise InputError(
                    f'{Path(path, changed_names[0])}: the file changed while the command ran, and '
                    'was kept; nothing was written'
                )
            if can_replace_target() and is_replaceable:
                _replace_directory(temporary, target)
            else:
                for name in file_names:
                    (target / name).unlink(missing_ok=True)
                for name in reversed(new_names):
                    (temporary / name).replace(target / name)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    with suppress(OSError):
        _fsync(target.parent)


def is_stream_path(path: str | Path) -> bool:
    """Return whether `path` is a device, a pipe or an open file descriptor such as /dev/stdout."""
    is_special_file = os.path.exists(path) and not is_regular_file(path)  # noqa: PTH110
    return is_special_file or _find_descriptor(path) is not None


def is_regular_file(path: str | Path) -> bool:
    """Like `Path.is_file`, but False for a name that is too long or an inaccessible directory."""
    return os.path.isfile(path)  # noqa: PTH113


def is_same_file(a: str | Path, b: str | Path) -> bool:
    """Return whether `a` and `b` refer to the same existing file."""
    return Path(a).is_file() and Path(b).is_file() and Path(a).samefile(b)


class OutputFile(NamedTuple):
    """A planned output. `is_replaceable` tests if an existing file is an unmodified output."""

    path: Path
    is_replaceable: Callable[[Path], bool]


def validate_output_paths(
    outputs: Iterable[OutputFile], inputs: Iterable[str | Path | None], overwrite: bool
) -> None:
    """Raise InputError unless all outputs may be written. Call this before starting the work.

    Args:
        outputs: The files that the command will write.
        inputs: The files that it reads. Only iterated if an output exists, so it may be lazy.
        overwrite: Whether to allow replacing existing files other than `inputs`.
    """
    outputs_by_path: dict[str, OutputFile] = {}
    existing_outputs: dict[tuple[int, int], OutputFile] = {}
    for output in outputs:
        if (real_path := os.path.realpath(output.path)) in outputs_by_path:
            raise InputError(f'{output.path}: two outputs have this path; each needs its own')
        outputs_by_path[real_path] = output
        _pending_outputs.pop(real_path, None)
        _check_not_directory(output.path)
        if file_id := _get_file_id(output.path):
            existing_outputs[file_id] = output
    for input_path in filter(None, inputs if existing_outputs else ()):
        if (file_id := _get_file_id(input_path)) in existing_outputs:
            path = existing_outputs[file_id].path
            raise InputError(f'{path}: the output would overwrite an input; specify another path')
    if overwrite:
        return
    for output in existing_outputs.values():
        if not _can_replace(output):
            raise InputError(
                f'{output.path}: the file exists, and is not an unchanged output of this command; '
                'specify another path, or pass --overwrite to replace it'
            )
    _pending_outputs.update(outputs_by_path)


def make_checksummed_output(path: str | Path, command: str) -> OutputFile:
    """Describe an output of `command` that is recognized by its checksum file."""
    return OutputFile(Path(path), partial(matches_checksum_file, command=command))


def make_deterministic_output(path: Path, get_contents: Callable[[], bytes]) -> OutputFile:
    """Describe an output that is recognized by being equal to `get_contents()`."""
    return OutputFile(path, lambda existing: existing.read_bytes() == get_contents())


def embed_checksum(contents: bytes) -> bytes:
    """Replace the last `CHECKSUM_PLACEHOLDER` in `contents` with the checksum of the rest."""
    before, _, after = contents.rpartition(CHECKSUM_PLACEHOLDER.encode())
    checksum = hashlib.sha256(before + after).hexdigest()[:_CHECKSUM_LENGTH]
    return before + f'{_CHECKSUM_PREFIX}{checksum}'.encode() + after


def has_embedded_checksum(path: Path) -> bool:
    """Return whether the file at `path` contains a checksum that matches its contents."""
    contents = path.read_bytes()
    if not (matches := list(_CHECKSUM_PATTERN.finditer(contents))):
        return False
    start, end = matches[-1].span()
    template = contents[:start] + CHECKSUM_PLACEHOLDER.encode() + contents[end:]
    return embed_checksum(template) == contents


def write_checksum_file(path: str | Path, command: str = '') -> None:
    """Record in a hidden file next to `path` that `command` wrote it. Streams are skipped."""
    if Path(path).is_file() and not is_stream_path(path):
        with atomic_write(_get_checksum_path(path), 'wb') as stream:
            stream.write(_compute_checksum_line(path, command))


def matches_checksum_file(path: str | Path, command: str = '') -> bool:
    """Return whether `path` is unchanged since `write_checksum_file(path, command)`."""
    file = _get_checksum_path(path)
    return file.is_file() and file.read_bytes() == _compute_checksum_line(path, command)


def _can_replace(output: OutputFile) -> bool:
    path = Path(output.path)
    try:
        return is_stream_path(path) or not path.stat().st_size or output.is_replaceable(path)
    except FileNotFoundError:
        return True


def _release_output(path: Path) -> bool:
    """Remove `path` from the pending outputs, and return whether it may still be replaced."""
    output = _pending_outputs.pop(os.path.realpath(path), None)
    return output is None or _can_replace(output)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize the replacements in `directory` across processes, without leaving a lock file."""
    with ExitStack() as stack:
        with suppress(OSError):  # It may not exist yet, and some file systems have no locks.
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _find_descriptor(path: str | Path) -> int | None:
    """Return the file descriptor that `path` names, such as 1 for /dev/stdout, or None."""
    link = Path(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        if link.name.isdecimal() and os.path.realpath(link.parent) == os.path.realpath('/dev/fd'):
            return int(link.name)
        try:
            link = link.parent / link.readlink()
        except OSError:
            break
    return None


def _get_checksum_name(name: str) -> str:
    return f'.{os.fsdecode(os.fsencode(name)[:_MAX_CHECKSUM_STEM_BYTES])}.irvg'


def _get_checksum_path(path: str | Path) -> Path:
    file = Path(os.path.realpath(path))
    return file.with_name(_get_checksum_name(file.name))


def _compute_checksum_line(path: str | Path, command: str) -> bytes:
    with Path(path).open('rb') as stream:
        return f'{hashlib.file_digest(stream, "sha256").hexdigest()} {command}\n'.encode()


def _get_file_id(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, or None for any other path."""
    if not is_regular_file(path):
        return None
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _check_not_directory(path: str | Path) -> None:
    if os.path.isdir(os.path.realpath(path)):  # noqa: PTH112 (Path.is_dir raises on long names)
        raise InputError(f'{path}: cannot write: the path is a directory; specify a file name')


def _replace_directory(source: Path, target: Path) -> None:
    # rename() cannot replace a non-empty directory, so move the old one away first.
    backup = source.with_suffix('.old')
    try:
        if target.exists():
            shutil.copymode(target, source)
            target.rename(backup)
        source.rename(target)
    except BaseException:
        if backup.exists() and not target.exists():
            backup.rename(target)
        raise
    shutil.rmtree(backup, ignore_errors=True)


def _create_temporary(
    target: Path, create: Callable[[Path], None] = lambda path: path.touch(exist_ok=False)
) -> Path:
    # If the parent is a file, `create` fails with the clearer message "Not a directory".
    with suppress(FileExistsError):
        target.parent.mkdir(parents=True, exist_ok=True)
    suffix = '.part' if target.suffix == '.tmp' else '.tmp'
    stem = target.stem[:_MAX_TEMPORARY_STEM_CHARS]
    temporary = target.with_name(f'.{stem}.{os.urandom(6).hex()}{suffix}')
    create(temporary)
    return temporary


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _convert_write_errors(path: str | Path, scope: Path | None = None) -> Iterator[None]:
    """Report an OSError as a failure to write `path`, unless it names a file outside `scope`."""
    try:
        yield
    except OSError as error:
        is_unrelated = (
            scope and error.filename and not Path(str(error.filename)).is_relative_to(scope)
        )
        if is_unrelated or isinstance(error, BrokenPipeError):
            raise
        error_type = IrvgError if error.errno in _STORAGE_ERRNOS else InputError
        raise error_type(f'{path}: cannot write: {error.strerror or error}') from error

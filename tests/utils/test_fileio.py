import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from irvg_mm.errors import InputError, IrvgError
from irvg_mm.utils.fileio import (
    atomic_write,
    make_checksummed_output,
    validate_output_paths,
    write_checksum_file,
    write_directory_atomically,
    write_path_atomically,
)


def test_atomic_write_creates_parents_and_follows_umask(tmp_path):
    target = tmp_path / 'a' / 'b' / 'out.txt'
    previous_umask = os.umask(0o027)
    try:
        with atomic_write(target) as stream:
            stream.write('café\n')
    finally:
        os.umask(previous_umask)
    assert target.read_bytes() == b'caf\xc3\xa9\n'
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize('name', ['model.pth', 'x.tmp', 'n' * 251 + '.pth'])
def test_atomic_path_uses_hidden_file_with_other_suffix(tmp_path, name):
    target = tmp_path / name
    with write_path_atomically(target) as temporary:
        temporary.write_bytes(b'1')
        assert temporary.parent == tmp_path and temporary.name.startswith('.')
        assert temporary.suffix != target.suffix and not target.exists()
    assert target.read_bytes() == b'1'


@pytest.mark.parametrize(
    ('error', 'expected_type'),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, 'No space left on device'), IrvgError),
        (FileNotFoundError(errno.ENOENT, 'No such file', 'an input'), FileNotFoundError),
    ],
)
def test_atomic_write_keeps_original_on_failure(tmp_path, error, expected_type):
    target = tmp_path / 'out.txt'
    target.write_text('old')
    with pytest.raises(expected_type) as caught, atomic_write(target) as stream:
        stream.write('new')
        raise error
    assert caught.type is expected_type
    assert target.read_text() == 'old'
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize(
    ('name', 'expected_message'), [('', 'the path is a directory'), ('file/x', 'Not a directory')]
)
def test_atomic_write_reports_unwritable_path(tmp_path, name, expected_message):
    (tmp_path / 'file').touch()
    with pytest.raises(InputError) as caught, atomic_write(tmp_path / name):
        pass
    assert str(caught.value).startswith(f'{tmp_path / name}: cannot write: {expected_message}')


def test_atomic_write_preserves_symlink_and_mode(tmp_path):
    target, link = tmp_path / 'real', tmp_path / 'link'
    target.touch(0o600)
    link.symlink_to(target)
    with atomic_write(link, 'wb') as stream:
        stream.write(b'new')
    assert link.is_symlink() and target.read_bytes() == b'new'
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_atomic_write_writes_through_pipe(tmp_path):
    pipe = tmp_path / 'pipe'
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with atomic_write(pipe) as stream:
            stream.write('through')
        assert reader.read() == 'through'
    assert pipe.is_fifo()


def test_atomic_write_rejects_append_mode(tmp_path):
    with pytest.raises(ValueError, match='mode'), atomic_write(tmp_path / 'x', 'a'):
        pass


@pytest.mark.parametrize('has_earlier_output', [False, True])
def test_atomic_write_keeps_file_saved_after_validation(tmp_path, has_earlier_output):
    target = tmp_path / 'out.txt'
    if has_earlier_output:
        target.write_text('old')
        write_checksum_file(target, 'test')
    validate_output_paths([make_checksummed_output(target, 'test')], (), overwrite=False)
    target.write_text('user content')
    with pytest.raises(InputError, match='changed while') as caught, atomic_write(target) as stream:
        stream.write('new')
    (new_path,) = tmp_path.glob('out.*.txt')
    assert str(caught.value).endswith(str(new_path))
    assert (target.read_text(), new_path.read_text()) == ('user content', 'new')


def test_atomic_write_appends_to_redirected_descriptor(tmp_path):
    target = tmp_path / 'all.txt'
    target.write_text('earlier\n')
    with target.open('a') as redirection:
        path = f'/dev/fd/{redirection.fileno()}'
        validate_output_paths([make_checksummed_output(path, 'test')], (), overwrite=False)
        with atomic_write(path) as stream:
            stream.write('later\n')
        write_checksum_file(path, 'test')
    assert target.read_text() == 'earlier\nlater\n'
    assert list(tmp_path.iterdir()) == [target]


def write_directory(path, contents):
    with write_directory_atomically(path, 'abc', allow_other_files=True) as staging:
        for name in 'abc':
            (staging / name).write_text(contents)


def read_directory(path):
    return {file.name: file.read_text() for file in path.glob('[abc]')}


@pytest.fixture(params=[False, True], ids=['outputs only', 'with other files'])
def output_directory(request, tmp_path):
    write_directory(tmp_path / 'out', 'old')
    if request.param:
        (tmp_path / 'out/notes').touch()
    return tmp_path / 'out'


def test_atomic_directory_never_exposes_files_of_two_runs(output_directory, monkeypatch):
    states = []  # What a process that is killed after each operation would leave

    def record_state(operation):
        return lambda *args, **kwargs: (
            operation(*args, **kwargs),
            states.append(read_directory(output_directory)),
        )

    for name in ('rename', 'replace', 'unlink'):
        monkeypatch.setattr(os, name, record_state(getattr(os, name)))
    write_directory(output_directory, 'new')
    assert states[-1] == dict.fromkeys('abc', 'new')
    assert all(len(set(state.values())) <= 1 for state in states)
    assert all(len(state) == 3 for state in states if 'a' in state)
    assert (output_directory / 'notes').exists() or {len(state) for state in states} == {0, 3}


def test_atomic_directory_serializes_concurrent_runs(output_directory):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: write_directory(output_directory, str(run)), range(12)))
    state = read_directory(output_directory)
    assert len(state) == 3 and len(set(state.values())) == 1
    assert not list(output_directory.parent.rglob('.*'))


def test_atomic_directory_keeps_file_saved_after_validation(tmp_path):
    validate_output_paths([make_checksummed_output(tmp_path / 'b', 'test')], (), overwrite=False)
    (tmp_path / 'b').write_text('user content')
    with pytest.raises(InputError, match='changed while'):
        write_directory(tmp_path, 'new')
    assert read_directory(tmp_path) == {'b': 'user content'}

import pytest

from irvg_mm.cli.main import main
from irvg_mm.records import read_records


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_convert(capsys):
    """Return a function that runs `irvg convert`, and returns the records and standard output."""

    def run_command(*argv, output='out.jsonl'):
        exit_status = main(['convert', *map(str, argv), '--output', output])
        captured = capsys.readouterr()
        assert exit_status == 0, captured.err
        return list(read_records(output)), captured.out

    return run_command


@pytest.fixture
def run_failing_convert(tmp_path, capsys):
    """Return a function that expects `irvg convert` to change no file, and returns its error."""

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob('*')}

    def run_command(*argv, output='out.jsonl'):
        files_before = read_files()
        assert main(['convert', *map(str, argv), '--output', output]) == 2
        assert read_files() == files_before
        (error_line,) = capsys.readouterr().err.splitlines()
        return error_line

    return run_command

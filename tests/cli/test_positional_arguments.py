import shlex
from pathlib import Path

import pytest

from irvg_mm.cli.positional_arguments import split_positionals
from irvg_mm.errors import InputError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('a.jpg', 'my b.PNG', 'dog/c.jpg', 'images/d.jpg', 'day2/e.jpg', 'cat', 'IMG_7'):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ('command_line', 'expected_texts'),
    [
        ('a.jpg "my b.PNG" IMG_7 "a dog"', ['a dog']),
        ('"a dog" a.jpg "my b.PNG"', ['a dog']),
        ('"a dog" a.jpg zebra', ['a dog', 'zebra']),
        ('a.jpg dog cat "a cow"', ['dog', 'cat', 'a cow']),
        ('dog cat a.jpg', ['dog', 'cat']),
        ('images dog', ['dog']),
        ('a.jpg dog? "is it no. 7?"', ['dog?', 'is it no. 7?']),
        ('images day2 dog/ ./dog . a.jpg "a dog"', ['a dog']),
        ('a.jpg red/white "no. 7" 3.5 "a dog." !!', ['red/white', 'no. 7', '3.5', 'a dog.', '!!']),
        (f'a.jpg {"x" * 5000}', ['x' * 5000]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_split_positionals_classifies_each_argument(command_line, expected_texts):
    arguments = shlex.split(command_line)
    paths, texts, _ = split_positionals(arguments)
    assert texts == expected_texts
    assert paths == [argument for argument in arguments if argument not in expected_texts]


@pytest.mark.parametrize(
    'path',
    [
        *('missing.jpg', 'my missing.JPG', 'a.jgp', 'a.heic', 'missing/', './missing'),
        *('dog/missing', '*.jpg', 'IMG_*', 'IMG_00??', 'DSC????', 'day?a', 'IMG_[0-9]'),
    ],
)
def test_split_positionals_rejects_missing_path(path):
    for index in range(3):
        arguments = ['a.jpg', 'a dog']
        arguments.insert(index, path)
        with pytest.raises(InputError, match='no such image') as error_info:
            split_positionals(arguments)
        assert str(error_info.value).startswith(path)
    assert split_positionals(['a.jpg'], [path]).texts == [path]


def test_split_positionals_reports_ambiguous_directory_name():
    with pytest.raises(InputError, match='write dog/ for the directory, or --text dog'):
        split_positionals(['images', 'dog', 'a cow'])
    (warning,) = split_positionals(['a.jpg', 'dog', 'cat']).warnings
    assert 'write dog/ for the directory' in warning

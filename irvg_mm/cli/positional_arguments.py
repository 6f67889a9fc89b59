"""Splits the positional arguments of `irvg predict` into paths and expressions.

The syntax of an argument takes precedence over the file system: "dog" is an expression even if a
directory has that name, and `missing.jpg` is a path even if it does not exist.
"""

# Unlike those of pathlib, the predicates of os.path do not raise on an overlong name.
# ruff: noqa: PTH110, PTH112, PTH120

import re
from collections.abc import Sequence
from os.path import dirname, exists, isdir
from pathlib import Path
from typing import NamedTuple

from irvg_mm.errors import InputError
from irvg_mm.records.photos import HEIC_SUFFIXES, IMAGE_SUFFIXES, list_images
from irvg_mm.utils.video_io import VIDEO_SUFFIXES

_PATH_PATTERN = re.compile(
    r"""
      (\.{1,2}|~|\w+:/)?/\S*\w.*    # the prefix of a path or a URL
    | .*\w/                         # a trailing slash
    | \S*\w\.[a-z]\w{1,4}           # a file extension
    | (?=\S*\w)\S*(                 # an unexpanded glob, but not a question such as "dog?"
        \* | \?[\w/] | [\d_/-]\? | \?{3} | \w\[[\w!^-]+\] | \[\w-\w\]
      )\S*
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Matches natural-language words and numbers, but not `day2`, `batch_a` or `2024-05`.
_PHRASE_PATTERN = re.compile(r"(\d+|([^\W\d_]|['-])+)(,? (\d+|([^\W\d_]|['-])+))*")


class Positionals(NamedTuple):
    """Existing `paths`, expression `texts`, and `warnings` for texts that also name a directory."""

    paths: list[str]
    texts: list[str]
    warnings: list[str]


def split_positionals(arguments: Sequence[str], explicit_texts: Sequence[str] = ()) -> Positionals:
    """Classify `arguments`, and append `explicit_texts` (the `--text` values) to the texts."""
    path_mask = [_is_path(argument) for argument in arguments]
    # Unless the paths come last, the first argument is a path, even a bare directory name.
    if arguments and not path_mask[0]:
        could_be_path = ' ' not in arguments[0] or exists(arguments[0])
        texts_come_last = not path_mask[-1] or bool(explicit_texts)
        path_mask[0] = not any(path_mask) or (could_be_path and texts_come_last)
    paths = [value for value, is_path in zip(arguments, path_mask, strict=True) if is_path]
    texts = [value for value, is_path in zip(arguments, path_mask, strict=True) if not is_path]
    for path in paths:
        if not exists(path):
            hint = '' if _has_media_suffix(path) else '; if it is an expression, pass it to --text'
            raise InputError(f'{path}: no such image or directory{hint}')
    if not paths or not (texts or explicit_texts):
        raise InputError('expected an image and at least one expression, or --input RECORDS')
    directory_texts = [text for text in texts if isdir(text) and list_images(Path(text))[0]]
    # In `monday tuesday "a dog"`, the second argument can be a directory or an expression.
    last_text = (explicit_texts or texts)[-1]
    is_second_ambiguous = bool(directory_texts) and directory_texts[0] == arguments[1]
    if is_second_ambiguous and isdir(arguments[0]) and last_text not in directory_texts:
        raise InputError(
            f'{arguments[1]}: ambiguous argument; write {arguments[1]}/ for the directory, '
            f'or --text {arguments[1]} for the expression'
        )
    warnings = [
        f'"{text}" is treated as an expression; write {text}/ for the directory'
        for text in directory_texts
    ]
    return Positionals(paths, [*texts, *explicit_texts], warnings)


def _is_path(argument: str) -> bool:
    if _has_media_suffix(argument) or _PATH_PATTERN.fullmatch(argument):
        return True
    return not _PHRASE_PATTERN.fullmatch(argument) if exists(argument) else isdir(dirname(argument))


def _has_media_suffix(argument: str) -> bool:
    return argument.lower().endswith(IMAGE_SUFFIXES + HEIC_SUFFIXES + VIDEO_SUFFIXES)

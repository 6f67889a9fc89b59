"""Validate and quote text, and detect its Unicode scripts (Latin, Cyrillic, Han, ...).

A model predicts a box even for text in a script that it was not trained on, so such expressions
are rejected up front.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from typing import TYPE_CHECKING

from irvg_mm.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NUL_OR_SURROGATE = re.compile('[\0\ud800-\udfff]')
_SCRIPT_ALIASES = {'CJK': 'Han', 'IDEOGRAPHIC': 'Han', 'HIRAGANA': 'Kana', 'KATAKANA': 'Kana'}
# Emoji whose base character is a digit or a letter, such as keycaps.
_ALPHANUMERIC_EMOJI = re.compile('.\ufe0f?\u20e3|.\ufe0f|\u2139')
_MIN_SCRIPT_LETTER_FRACTION = 0.25
_MIN_SCRIPT_TOKEN_FRACTION = 0.05
# The minimum number of multi-character tokens of a supported script. It excludes Kana in English
# RoBERTa and includes Myanmar in multilingual BERT.
_MIN_SUBWORD_COUNT = 50


def quote_value(value: object) -> str:
    """Format `value` for an error message, as single-line JSON of at most 80 characters."""
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= 80 else f'{text[:38]}...{text[-39:]}'


def escape_unprintable(text: str) -> str:
    """Backslash-escape terminal control codes, surrogates and other unprintable characters."""
    return ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_blank(text: str) -> bool:
    """Return whether `text` has only whitespace and invisible characters, such as U+200B."""
    return not any(map(str.isprintable, ''.join(text.split())))


def validate_text(value: object, key: str) -> str:
    """Return `value` if it is a valid, non-blank string, or raise an InputError naming `key`."""
    if not isinstance(value, str):
        raise InputError(f'"{key}" must be a string, got {quote_value(value)}')
    if is_blank(value):
        raise InputError(f'"{key}" is empty')
    if match := _NUL_OR_SURROGATE.search(value):
        raise InputError(f'"{key}" contains the invalid character U+{ord(match[0]):04X}')
    return value


def check_expression(text: object, supported_scripts: Collection[str] | None = None) -> None:
    """Raise InputError if `text` has no letter or digit, or none in `supported_scripts`."""
    text_without_emoji = _ALPHANUMERIC_EMOJI.sub('', validate_text(text, 'text'))
    digits = [_normalize_character(char) for char in text_without_emoji if char.isdecimal()]
    scripts = set(_count_letters_by_script(text_without_emoji))
    if not scripts and not digits:
        raise InputError(f'the expression {quote_value(text)} contains no letter or digit')
    if not scripts and not any(map(str.isascii, digits)):
        scripts = set(map(_get_script, digits))
    if supported_scripts and scripts and scripts.isdisjoint(supported_scripts):
        raise InputError(
            f'the expression {quote_value(text)} is in {" and ".join(sorted(scripts))} script, '
            f'which the model was not trained on; it supports '
            f'{", ".join(sorted(supported_scripts))}'
        )


def detect_text_scripts(texts: Iterable[str]) -> set[str]:
    """Return the scripts that make up at least a quarter of the letters of one of `texts`."""
    return {
        script
        for counts in map(_count_letters_by_script, texts)
        for script, count in counts.items()
        if count / counts.total() >= _MIN_SCRIPT_LETTER_FRACTION
    }


def detect_vocabulary_scripts(tokenizer: 'Tokenizer') -> set[str]:
    """Infer the supported scripts from `tokenizer`, for a model that does not record them.

    An English vocabulary has single letters of many scripts, but few longer tokens in them. So a
    script needs many multi-character tokens or, like Han, a large fraction of all tokens.
    """
    token_counts: Counter[str] = Counter()
    subword_counts: Counter[str] = Counter()
    vocabulary = tokenizer.get_vocab()
    for token, token_id in vocabulary.items():
        # A byte-level vocabulary encodes every script as accented Latin letters.
        text = (token if token.isascii() else tokenizer.decode([token_id])).strip('# ')
        if text and text[0].isalpha():
            token_counts[_get_script(text[0])] += 1
            subword_counts[_get_script(text[0])] += len(text) > 1
    min_subword_count = min(_MIN_SUBWORD_COUNT, len(vocabulary) / 100)
    return {
        script
        for script, count in token_counts.items()
        if subword_counts[script] >= min_subword_count
        or count / token_counts.total() >= _MIN_SCRIPT_TOKEN_FRACTION
    }


def _count_letters_by_script(text: str) -> Counter[str]:
    return Counter(map(_get_script, filter(str.isalpha, text)))


@cache
def _get_script(character: str) -> str:
    """Return the first word of the Unicode name: 'Cyrillic' for CYRILLIC SMALL LETTER A."""
    name = unicodedata.name(_normalize_character(character), 'UNKNOWN')
    prefix = re.split('[ -]', name.removeprefix('EXTENDED '))[0]
    return _SCRIPT_ALIASES.get(prefix, prefix.title())


def _normalize_character(character: str) -> str:
    """Map a full-width, bold or superscript letter or digit to its base form."""
    return next(filter(str.isalnum, unicodedata.normalize('NFKC', character)), character)

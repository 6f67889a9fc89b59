"""Masked reference augmentation (sections 3.1 and 4.4 of the paper)."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from irvg_mm.errors import InputError
from irvg_mm.language.lexicon import AUXILIARIES, DISTRIBUTIVE_QUANTIFIERS
from irvg_mm.language.tagging import TaggedWord, tag_words

#: Penn Treebank tags in masking order. Adverbs, including "not", are never masked.
_TIERS = (
    'IN TO RP CC DT PDT WDT',  # prepositions, conjunctions, determiners
    'MD PRP PRP$ WP WP$ EX CD',  # auxiliaries, pronouns, numbers
    'JJ JJR JJS VB VBD VBG VBN VBP VBZ',  # adjectives, verbs
)
_TIER_BY_TAG = {tag: tier for tier, tags in enumerate(_TIERS) for tag in tags.split()}
_PUNCTUATION = ',.;:!? '
#: RefCOCOg has spaces inside words ("it ' s", "mid - air") and before punctuation.
_UNIT_PATTERN = re.compile(
    r"\S+(?: [-/] \S+| (?:n't|s|['\u2019] ?(?:d|ll|m|re|s|t|ve))\b\S*| [,.;:!?]+(?!\S))*",
    re.IGNORECASE,
)


class _MaskingUnit(NamedTuple):
    """A word with its clitics and hyphens, which is masked as a whole unless `tier` is None."""

    word: str
    punctuation: str
    is_non_noun: bool
    tier: int | None


def mask_references(
    text: str,
    rng: random.Random,
    *,
    count: int = 3,
    mask_token: str | None = None,
    tagger: str = 'pattern',
) -> list[str]:
    """Return variants of `text`, each with one more masked word than the previous one.

    Each word is sampled from the first part-of-speech tier that still has one, until one non-noun
    is left. Nouns, contractions and words adjacent to a quote or bracket are never masked.

    Args:
        text: The full expression, which is not among the variants.
        rng: The only source of randomness.
        count: The maximum number of variants.
        mask_token: The replacement of a masked word, such as `'[MASK]'`. By default the word is
            deleted, as in the paper's Figure 2.
        tagger: See `tag_words`.
    """
    if count < 0:
        raise InputError(f'count of copies with masked words must be 0 or more, got {count}')
    text = ' '.join(text.split())
    units = list(_split_units(text, tag_words(text, tagger)))
    mask_order = []
    for tier in range(len(_TIERS)):
        indices = [index for index, unit in enumerate(units) if unit.tier == tier]
        rng.shuffle(indices)
        mask_order += indices
    num_variants = min(count, sum(unit.is_non_noun for unit in units) - 1, len(mask_order))
    masks = (set(mask_order[: index + 1]) for index in range(num_variants))
    return [_join_units(units, mask, mask_token) for mask in masks]


def _split_units(text: str, words: Sequence[TaggedWord]) -> Iterator[_MaskingUnit]:
    stop = 0
    for match in _UNIT_PATTERN.finditer(text):
        start = stop
        while stop < len(words) and words[stop].start < match.end():
            stop += 1
        unit_words = [word for word in words[start:stop] if any(map(str.isalnum, word.text))]
        unit_text = match[0].rstrip(_PUNCTUATION)
        is_non_noun = bool(unit_words) and not any(word.is_noun for word in unit_words)
        is_maskable = is_non_noun and unit_words[0].text.rstrip(_PUNCTUATION) == unit_text
        # Masking "every" in "every red cup" would turn a plural into a singular.
        marks_plural = start == 0 and unit_text.lower() in DISTRIBUTIVE_QUANTIFIERS
        tier = _get_tier(unit_words[0]) if is_maskable and not marks_plural else None
        yield _MaskingUnit(unit_text, match[0][len(unit_text) :], is_non_noun, tier)


def _get_tier(word: TaggedWord) -> int | None:
    # Penn tags distinguish modals from other verbs, but not auxiliaries such as "is" or "has".
    return _TIER_BY_TAG.get('MD' if word.text.lower() in AUXILIARIES else word.tag)


def _join_units(units: Sequence[_MaskingUnit], masked: set[int], mask_token: str | None) -> str:
    words: list[str] = []
    for index, unit in enumerate(units):
        if index not in masked:
            words.append(unit.word + unit.punctuation)
        elif mask_token is not None:
            words.append(mask_token + unit.punctuation)
        elif words and words[-1][-1] not in _PUNCTUATION:
            # The comma after a deleted word still ends the clause.
            words[-1] += unit.punctuation
    return ' '.join(words)

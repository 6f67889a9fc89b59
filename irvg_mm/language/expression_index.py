"""Text normalization, and an inverted index of the expressions of one image."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache

from irvg_mm.language.categories import find_mentions, get_confusable_categories
from irvg_mm.language.lexicon import ARTICLES, QUANTIFIERS, WORD_PATTERN, parse_words
from irvg_mm.language.parser import find_subject_category
from irvg_mm.records import Box, Record, is_plural

_STOP_WORDS = parse_words('at in is of on side to wearing with')
_COUNT_WORDS = QUANTIFIERS | parse_words('2 3 4 5 6')
_NUMBER_SUFFIX_PATTERN = re.compile(r'(?<=\w\w)(?:ies?|ves?|fe?s?|ys?|s{0,2}e?s?)$')
_CONJUNCTION_PATTERN = re.compile(r'[,;&]|\b(?:and|plus|as well as)\b', re.IGNORECASE)
#: A text whose rarest word occurs in more expressions than this matches without a scan.
_MAX_POSTING_LIST_LENGTH = 200
#: Keys that describe the whole image and belong to only one of its records.
_IMAGE_LEVEL_KEYS = ('objects', 'partly_labelled')


@lru_cache(maxsize=4096)
def normalize_words(text: str) -> tuple[str, ...]:
    """Return the case-folded words of `text`, without punctuation and articles."""
    words = WORD_PATTERN.findall(unicodedata.normalize('NFKC', text).casefold())
    return tuple(word for word in words if word not in ARTICLES)


def normalize_text(text: str) -> str:
    """Return a key for `text` that ignores case, spacing, punctuation and articles."""
    return ''.join(normalize_words(text))


def stem_word(word: str) -> str:
    """Strip the suffix of `word`, so that a regular plural and its singular are equal."""
    return _NUMBER_SUFFIX_PATTERN.sub('', word)


def enumerates_targets(record: Record) -> bool:
    """Return whether `record` may list its targets one by one, so that it can be partly true."""
    return len(record.boxes or ()) > 1 and bool(_CONJUNCTION_PATTERN.search(record.text))


def create_false_alarm(record: Record, text: str, kind: str, text_source: Record) -> Record:
    """Copy `record` with a new `text` and `kind` and no boxes; plural if `text_source` is."""
    extra = {key: value for key, value in record.extra.items() if key not in _IMAGE_LEVEL_KEYS}
    extra['source_text'] = record.text
    if is_plural(text_source):
        extra['family'] = 'plural'
    elif extra.get('family') == 'plural':
        del extra['family']
    return replace(record, text=text, boxes=(), kind=kind, extra=extra)


@lru_cache(maxsize=4096)
def _extract_content_words(text: str) -> frozenset[str]:
    """Return the words of `text` except stop words, with synonyms mapped to COCO categories."""
    for mention in reversed(find_mentions(text)):
        text = f'{text[: mention.start]}{mention.category}{text[mention.end :]}'
    return frozenset(normalize_words(text)) - _STOP_WORDS


def _remove_grammatical_number(text: str) -> str:
    return ' '.join(sorted(map(stem_word, _extract_content_words(text) - _COUNT_WORDS)))


class ExpressionIndex:
    """An index of the `records` of one image, to reject false alarms that may be true.

    Absent records are indexed too, so that no false alarm is generated twice.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        records = list(records)
        self._labels = list(dict.fromkeys((record.text, record.boxes) for record in records))
        self._texts = list(dict.fromkeys(text for text, _ in self._labels))
        self._has_plurals = any(record.boxes and is_plural(record) for record in records)

    def matches(self, text: str, *, merge_synonyms: bool = False, is_plural: bool = False) -> bool:
        """Return whether an indexed expression equals `text` or contains all of its words.

        Args:
            text: The candidate false alarm.
            merge_synonyms: Treat all names of a COCO category as one word, so that "left guy"
                matches "man on the left in red".
            is_plural: Whether `text` is a plural. If it or an indexed target is one, number is
                ignored, so that "both red cups" matches "the red cup".
        """
        ignores_number = is_plural or self._has_plurals
        if ignores_number and self._stemmed_index.matches(_remove_grammatical_number(text)):
            return True
        if normalize_text(text) in self._normalized_texts:
            return True
        if merge_synonyms:
            words = _extract_content_words(text)
        else:
            words = frozenset(normalize_words(text)) - _STOP_WORDS
        if not words:
            return True
        postings = min((self._postings.get(word, []) for word in words), key=len)
        return len(postings) > _MAX_POSTING_LIST_LENGTH or any(map(words.issubset, postings))

    def has_distractor(self, record: Record) -> bool:
        """Return whether another target in the image may share the category of `record`."""
        category = find_subject_category(record.text)
        categories = (None, *get_confusable_categories(category)) if category else self._targets
        targets = (boxes for name in categories for boxes in self._targets.get(name, ()))
        return any(boxes != record.boxes for boxes in targets)

    @cached_property
    def words(self) -> frozenset[str]:
        """The lowercase words of all expressions."""
        return frozenset(WORD_PATTERN.findall(' '.join(self._texts).lower()))

    @cached_property
    def categories(self) -> frozenset[str]:
        """The COCO categories that any expression mentions."""
        mentions = (mention for text in self._texts for mention in find_mentions(text))
        return frozenset(mention.category for mention in mentions)

    @cached_property
    def _stemmed_index(self) -> 'ExpressionIndex':
        stemmed_texts = map(_remove_grammatical_number, self._texts)
        return ExpressionIndex(Record('', text, None) for text in stemmed_texts)

    @cached_property
    def _normalized_texts(self) -> frozenset[str]:
        return frozenset(map(normalize_text, self._texts))

    @cached_property
    def _postings(self) -> dict[str, list[frozenset[str]]]:
        """For each word, the word set of every expression that contains it."""
        postings: dict[str, list[frozenset[str]]] = {}
        word_sets = {
            _extract_content_words(text) | {*normalize_words(text)} for text in self._texts
        }
        for words in word_sets:
            for word in words:
                postings.setdefault(word, []).append(words)
        return postings

    @cached_property
    def _targets(self) -> dict[str | None, set[tuple[Box, ...]]]:
        """The target boxes by subject category, which is None if unknown."""
        targets: dict[str | None, set[tuple[Box, ...]]] = {}
        for text, boxes in self._labels:
            if boxes:
                targets.setdefault(find_subject_category(text), set()).add(boxes)
        return targets

"""The paper's random matching: use an expression of another image as a false alarm."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice

from irvg_mm.language.categories import get_confusable_categories
from irvg_mm.language.expression_index import (
    ExpressionIndex,
    create_false_alarm,
    enumerates_targets,
    normalize_words,
    stem_word,
)
from irvg_mm.language.parser import find_subject_category
from irvg_mm.records import Record, is_plural
from irvg_mm.records.record_table import RecordTable

_MAX_RANDOM_ATTEMPTS = 100
_MAX_SCANNED_RECORDS = 1000


@dataclass
class SwapSampler:
    """Samples expressions of other images as false alarms for one image.

    Attributes:
        table: The records to sample from.
        image_id: The image's ID in `table`.
        expression_index: The image's expressions. No text that matches them is sampled.
        present_categories: The categories in the image, if known. A text whose subject is one of
            them or confusable with one is rejected; a text with an unknown subject is a fallback.
        labeled_categories: The categories whose absence the labels prove; by default COCO's.
    """

    table: RecordTable
    image_id: int
    expression_index: ExpressionIndex
    present_categories: frozenset[str] | None = None
    labeled_categories: frozenset[str] | None = None

    def sample(self, index: int, rng: random.Random) -> Record | None:
        """Return a false alarm that replaces record `index`, or None if no text is eligible."""
        random_indices = (rng.randrange(len(self.table)) for _ in range(_MAX_RANDOM_ATTEMPTS))
        source = None
        for candidate in self._iter_eligible_records(random_indices):
            if self.present_categories is None or self._has_labeled_subject(candidate.text):
                source = candidate
                break
            source = source or candidate
        if source is None and not self._fallback_records:
            return None
        source = source or rng.choice(self._fallback_records)
        return create_false_alarm(self.table[index], source.text, 'swap', text_source=source)

    @cached_property
    def _fallback_records(self) -> list[Record]:
        """The eligible records of the next images, used if rejection sampling fails."""
        num_images = self.table.num_images
        image_ids = ((self.image_id + offset) % num_images for offset in range(1, num_images))
        indices = chain.from_iterable(map(self.table.get_record_indices, image_ids))
        return list(self._iter_eligible_records(islice(indices, _MAX_SCANNED_RECORDS)))

    def _iter_eligible_records(self, indices: Iterator[int]) -> Iterator[Record]:
        for index in indices:
            if self.table.image_ids[index] == self.image_id:
                continue
            record = self.table[index]
            if not record.boxes or enumerates_targets(record):
                continue
            text, plural = record.text, is_plural(record)
            if self.expression_index.matches(text, merge_synonyms=True, is_plural=plural):
                continue
            if not (self.present_categories and _may_refer_to(text, self.present_categories)):
                yield record

    def _has_labeled_subject(self, text: str) -> bool:
        category, labeled = find_subject_category(text), self.labeled_categories
        if labeled is None:
            return category is not None
        return category in labeled or _contains_any_name(text, _get_custom_categories(labeled))


def _may_refer_to(text: str, categories: frozenset[str]) -> bool:
    subject_category = find_subject_category(text)
    if subject_category is None:
        return _contains_any_name(text, categories)
    confusables = get_confusable_categories(subject_category)
    # A custom category such as "pedestrian" or "sofa" counts as its COCO equivalent.
    return any(
        name in confusables or find_subject_category(name) in confusables for name in categories
    ) or _contains_any_name(text, _get_custom_categories(categories))


@lru_cache(maxsize=256)
def _get_custom_categories(categories: frozenset[str]) -> frozenset[str]:
    """Return the non-COCO `categories`, which have no synonyms and match by name only."""
    return frozenset(name for name in categories if find_subject_category(name) != name)


def _contains_any_name(text: str, names: frozenset[str]) -> bool:
    return any(_stem_text(name) in _stem_text(text) for name in names)


@lru_cache(maxsize=4096)
def _stem_text(text: str) -> str:
    """Return the word stems of `text`, padded with spaces so that substrings are whole words."""
    return f' {" ".join(map(stem_word, normalize_words(text)))} '

"""Relate a dataset's category names to each other, and derive detection classes from records.

A detection converter stores all boxes of an image under the record key `objects`. Any other
record contributes its target boxes to the class that its subject names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from irvg_mm.errors import InputError
from irvg_mm.language.categories import COCO_CATEGORIES, get_confusable_categories
from irvg_mm.language.expression_index import normalize_words
from irvg_mm.language.lexicon import (
    COLORS,
    CONNECTIVES,
    POSITION_SYNONYMS,
    POSITIONS,
    is_countable,
    parse_words,
    pluralize,
)
from irvg_mm.language.parser import Subject, find_subject_mention, parse_subject
from irvg_mm.records.schema import Record, parse_boxes
from irvg_mm.utils.boxes import Box, compute_box_iou

#: The `extra` key of a class record that is true if every instance of the class has a box.
IS_EXHAUSTIVE_KEY = 'is_whole'
#: A subject becomes a class if it has a box in at least this many images.
_MIN_IMAGES_PER_CLASS = 5
_DUPLICATE_IOU_THRESHOLD = 0.8
#: Words that start a restriction of the name before them: "arrow left", "person with helmet".
_POSTMODIFIERS = CONNECTIVES | POSITIONS
#: An LVIS gloss, as in "bat (animal)", or a hyphen between whole words, unlike in "t-shirt".
_NAME_MARKUP_PATTERN = re.compile(r'\([^()]*\)|(?<=[^\W\d]{2})-(?=[^\W\d]{2})')
#: A name that contains a word of a group cannot take a modifier from the same group.
_EXCLUSIVE_MODIFIER_GROUPS = (
    COLORS,
    parse_words('big large little small'),
    parse_words('left right'),
    parse_words('bottom top'),
    frozenset(POSITION_SYNONYMS['middle']),
)


@cache
def format_category_name(category: str) -> str:
    """Return `category` as written in an expression: without glosses or joining hyphens."""
    return ' '.join(_NAME_MARKUP_PATTERN.sub(' ', category).split()) or category


@cache
def can_modify(modifier: str, category: str) -> bool:
    """Return whether `modifier` can apply to `category`; no color applies to "black rook"."""
    words = format_category_name(category).split()
    return all(group.isdisjoint(words) for group in _EXCLUSIVE_MODIFIER_GROUPS if modifier in group)


class CategoryVocabulary:
    """The relations among a dataset's `categories`, from their words and their COCO equivalents.

    Attributes:
        coco_names: Each category's COCO equivalent ("couch" for "sofa"), or else its own name.
        hyponyms: For each category, the others that its name also describes: "puppy" for "dog".
        confusables: For each category, the others that an annotator might confuse with it.
        countable: The categories whose plural denotes several of their instances.
    """

    def __init__(self, categories: Iterable[str]) -> None:
        names = {category: format_category_name(category) for category in categories}
        self.coco_names = {category: _get_coco_name(name) for category, name in names.items()}
        self.hyponyms = {category: set[str]() for category in names}
        self.confusables = {category: set[str]() for category in names}
        self._build_relations(names)
        # If "dogs" is a category too, the plural of "dog" is ambiguous.
        all_names = set(names.values())
        self.countable = {
            category
            for category, name in names.items()
            if is_countable(name) and (pluralize(name) == name or pluralize(name) not in all_names)
        }

    def _build_relations(self, names: dict[str, str]) -> None:
        """Fill `hyponyms` and `confusables` by hash lookup, which avoids comparing all pairs."""
        phrases = {key: ' '.join(normalize_words(name)) or name for key, name in names.items()}
        by_phrase, by_letters, by_coco_name = (defaultdict[str, set[str]](set) for _ in range(3))
        for category, phrase in phrases.items():
            by_phrase[phrase].add(category)
            by_letters[phrase.replace(' ', '')].add(category)
            by_coco_name[self.coco_names[category]].add(category)
        for category, phrase in phrases.items():
            coco_name = self.coco_names[category]
            hypernyms = (by_phrase[name] for name in (coco_name, *_iter_hypernyms(phrase)))
            for other in by_letters[phrase.replace(' ', '')].union(*hypernyms) - {category}:
                self.hyponyms[other].add(category)
                self.confusables[other].add(category)
                self.confusables[category].add(other)
            for name in get_confusable_categories(coco_name):
                self.confusables[category] |= by_coco_name[name] - {category}


def _iter_hypernyms(name: str) -> Iterator[str]:
    """Yield the word suffixes of `name`, and each prefix that a postmodifier follows."""
    words = name.split()
    for index in range(1, len(words)):
        if words[index] in _POSTMODIFIERS:
            yield ' '.join(words[:index])
        if name not in COCO_CATEGORIES:
            yield ' '.join(words[index:])


def _get_coco_name(name: str) -> str:
    if name in COCO_CATEGORIES:
        return name
    mention = find_subject_mention(name)
    return mention.category if mention and mention.end == len(name) else name


def find_classes(records_by_image: Iterable[Sequence[Record]]) -> list[str]:
    """Return the sorted classes of `records_by_image`: all annotated ones and frequent subjects."""
    annotated, image_counts = set[str](), Counter[str]()
    adjectives_by_noun: dict[str, set[str]] = defaultdict(set)
    spellings: dict[str, str] = {}
    for records in records_by_image:
        annotated |= get_annotated_classes(records)
        _check_class_spellings(records, spellings)
        subjects = (subject for record, subject in _parse_subjects(records) if record.boxes)
        subject_names = {subject.names for subject in subjects if subject.names}
        image_counts.update({name for names in subject_names for name in names})
        for names in subject_names:
            adjectives_by_noun[names[-1]].add(names[0].removesuffix(names[-1]))
    for name in [*annotated, *image_counts]:
        if (plural := pluralize(name)) != name and plural not in annotated:
            image_counts[name] += image_counts.pop(plural, 0)
            adjectives_by_noun[name] |= adjectives_by_noun.pop(plural, set())
    for noun, adjectives in adjectives_by_noun.items():
        # "Blood cell" is not a class if every expression says "white blood cell".
        if len(adjectives) == 1 and '' not in adjectives:
            del image_counts[noun]
    frequent = (name for name, count in image_counts.items() if count >= _MIN_IMAGES_PER_CLASS)
    return sorted(annotated.union(frequent))


def get_annotated_classes(records: Iterable[Record]) -> set[str]:
    """Return the classes that have a box under the `objects` key of any of `records`."""
    return {name for record in records for name, boxes in _parse_objects(record).items() if boxes}


def build_class_records(records: Sequence[Record], classes: Sequence[str]) -> list[Record]:
    """Convert the `records` of one image to one record for each of `classes`.

    Each has the class name as its text, the class's xyxy pixel boxes, and `IS_EXHAUSTIVE_KEY`.
    """
    boxes: dict[str, list[Box]] = defaultdict(list)
    exhaustive: set[str] = set()
    for record in records:
        for name, class_boxes in _parse_objects(record).items():
            _add_distinct_boxes(boxes[name], class_boxes)
        partly_labeled = record.extra.get('partly_labelled')
        if 'objects' in record.extra and partly_labeled is not True:
            exhaustive |= set(classes) - {*map(_normalize_class_name, partly_labeled or ())}
    for record, subject in _parse_subjects(records):
        for name in subject.match_classes(classes):
            _add_distinct_boxes(boxes[name], record.boxes or ())
            if subject.is_exhaustive(name, is_absent=not record.boxes):
                exhaustive.add(name)
    template = replace(next((record for record in records if record.width), records[0]), kind=None)
    return [
        replace(
            template,
            text=name,
            boxes=tuple(boxes[name]),
            extra={IS_EXHAUSTIVE_KEY: name in exhaustive},
        )
        for name in classes
    ]


def get_record_class(record: Record, classes: Sequence[str]) -> str | None:
    """Return the one of `classes` that the subject of `record` names, or None."""
    if _is_generated(record):
        name = _normalize_class_name(format_category_name(record.extra['category']))
        return name if name in classes else None
    return next(iter(parse_subject(record.text).match_classes(classes)), None)


def _check_class_spellings(records: Iterable[Record], spellings: dict[str, str]) -> None:
    """Reject two classes that normalize to one name. `spellings` accumulates the names seen."""
    for record in records:
        for name in record.extra.get('objects', ()):
            if (other := spellings.setdefault(_normalize_class_name(name), name)) != name:
                raise InputError(
                    f'{record.location}: the classes "{other}" and "{name}" differ only in case or '
                    'spacing, which the model ignores; rename or merge them with '
                    '`irvg convert --names`'
                )


def _parse_objects(record: Record) -> dict[str, tuple[Box, ...]]:
    objects = record.extra.get('objects', {})
    if not isinstance(objects, dict):
        raise InputError(f'{record.location}: "objects" must map each class to a list of boxes')
    try:
        return {_normalize_class_name(name): parse_boxes(boxes) for name, boxes in objects.items()}
    except InputError as error:
        raise InputError(f'{record.location}: in "objects", {error}') from None


def _parse_subjects(records: Sequence[Record]) -> Iterator[tuple[Record, Subject]]:
    """Pair `records` with their subjects, skipping generated ones that `objects` already covers."""
    has_objects = any('objects' in record.extra for record in records)
    for record in records:
        if not (has_objects and _is_generated(record)):
            yield record, parse_subject(record.text)


def _is_generated(record: Record) -> bool:
    return 'family' in record.extra and isinstance(record.extra.get('category'), str)


def _add_distinct_boxes(boxes: list[Box], new_boxes: Iterable[Box]) -> None:
    boxes += [
        new_box
        for new_box in new_boxes
        if all(compute_box_iou(new_box, box) < _DUPLICATE_IOU_THRESHOLD for box in boxes)
    ]


def _normalize_class_name(name: object) -> str:
    return ' '.join(str(name).lower().split())

"""The paper's edited false alarms: one replacement that makes an expression false."""

import random
import re
from functools import cache
from typing import NamedTuple

from irvg_mm.language.categories import get_confusable_categories
from irvg_mm.language.edit_rules import EDIT_RULES, Replacement, TokenizedText
from irvg_mm.language.expression_index import (
    ExpressionIndex,
    create_false_alarm,
    enumerates_targets,
)
from irvg_mm.language.lexicon import parse_substitutions
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable

#: A longer text, in characters, is not edited.
MAX_TEXT_LENGTH = 1000
#: Sampling weights, which are higher for kinds that fewer expressions allow.
_KIND_WEIGHTS = {'noun': 1, 'attribute': 3, 'spatial': 12, 'fine-grained': 24}
#: Text after a match is negated, quoted or an alternative, so an edit there can remain true.
_NON_ASSERTION_PATTERN = re.compile(
    r'\b(?:not|no|without|except|or|cannot|cant|dont|isnt|says?|saying|reads|named|called|words?)\b'
    r"|n ?['\u2019] ?t\b|[\"\u201c]",
    re.IGNORECASE,
)
_TRAILING_ARTICLE_PATTERN = re.compile(r'\b(an?)(\s+)$', re.IGNORECASE)
#: Maps a substitute to the words which suggest that it holds in the image.
_RELATED_WORDS = parse_substitutions("""
    red > maroon burgundy reddish crimson pink orange; blue > navy teal turquoise aqua denim bluish;
    green > olive lime teal greenish; yellow > gold golden yellowish; black > dark blk;
    purple > violet lavender magenta maroon; pink > magenta peach red; white > cream beige light;
    brown > tan beige brunette; blond > blonde; gray > grey silver;
    left > leftmost lefty leftest; right > rightmost righty rightest; top > upper topmost;
    bottom > lower; behind > back background rear; in_front_of > front infront;
    under below > under below beneath underneath; above on_top_of > above over top atop;
    far_away_from farthest_from > far farthest furthest distance background;
    closest_to > closest nearest front foreground; background > back behind distance;
    foreground > front closest; large > big bigger biggest larger largest huge;
    small > little smaller smallest tiny; larger largest > big bigger biggest large larger largest;
    smaller smallest > little small smaller smallest; old > older elderly; young > younger little;
    sitting > seated sits sat; standing > stands; metal > steel silver metallic; wooden > wood;
    plaid > checkered checked; striped > stripes stripe stripped; hat > cap beanie helmet;
    skier > skiier skiing snow snowy slope; surfer > surfing surf wave wetsuit water beach ocean;
    skateboarder > skater skating skateboarding skate board; tennis_player > tennis court;
    batter > baseball catcher umpire pitcher hitter; sand > beach dirt; grass > field lawn;
    snow > snowy ski skis skier; lake > water river sea ocean; road > street; coat > jacket;
    without > no
""")


class Edit(NamedTuple):
    """An edited `text`, and the `kind` of the edit, a key of `EDIT_RULES`."""

    text: str
    kind: str


def edits(text: str) -> list[Edit]:
    """Return every single edit of `text`, except those that `text` itself suggests are true."""
    replacements_by_kind = _find_replacements(text, ExpressionIndex([Record('', text, None)]))
    return [
        Edit(_apply_replacement(text, replacement), kind)
        for kind, replacements in replacements_by_kind.items()
        for replacement in replacements
    ]


def draw_edit(
    table: RecordTable,
    index: int,
    rng: random.Random,
    present_categories: frozenset[str] | None = None,
    expression_index: ExpressionIndex | None = None,
) -> Record | None:
    """Sample a false alarm by editing the text of a record.

    The edit introduces no word, synonym or category that occurs in an expression of the same
    image, and the result matches none of those expressions.

    Args:
        table: The records, including the other expressions of the image.
        index: The index in `table` of the record to edit.
        rng: The only source of randomness.
        present_categories: The COCO categories in the image, if it has instance labels.
        expression_index: The image's expressions. By default each call rebuilds it from `table`.

    Returns:
        An absent record, or None if the record has no target or allows no edit.
    """
    record = table[index]
    if not record.boxes or enumerates_targets(record):
        return None
    if expression_index is None:
        indices = table.get_record_indices(table.image_ids[index])
        expression_index = ExpressionIndex(table[i] for i in indices)
    by_kind = _find_replacements(record.text, expression_index, present_categories or frozenset())
    is_ambiguous = any(edit.matches_distractor for group in by_kind.values() for edit in group)
    if is_ambiguous and expression_index.has_distractor(record):
        for replacements in by_kind.values():
            replacements[:] = [edit for edit in replacements if not edit.matches_distractor]
    while kinds := [kind for kind, replacements in by_kind.items() if replacements]:
        [kind] = rng.choices(kinds, [_KIND_WEIGHTS[kind] for kind in kinds])
        replacement = by_kind[kind].pop(rng.randrange(len(by_kind[kind])))
        text = _apply_replacement(record.text, replacement)
        if not expression_index.matches(text):
            return create_false_alarm(record, text, kind, text_source=record)
    return None


def _find_replacements(
    text: str, expression_index: ExpressionIndex, present_categories: frozenset[str] = frozenset()
) -> dict[str, list[Replacement]]:
    """Return the replacements by kind, except those that the image's labels suggest are true."""
    if len(text) > MAX_TEXT_LENGTH:
        return {}
    tokens, editable_length = TokenizedText(text), len(text)
    if match := _NON_ASSERTION_PATTERN.search(text):
        editable_length = 0 if match[0].lower() == 'or' else match.start()
    categories = present_categories | expression_index.categories
    excluded_categories = frozenset[str]().union(*map(get_confusable_categories, categories))
    return {
        kind: [
            replacement
            for replacement in propose_replacements(tokens)
            if replacement.end <= editable_length
            and replacement.category not in excluded_categories
            and _get_related_words(replacement.substitute).isdisjoint(expression_index.words)
        ]
        for kind, propose_replacements in EDIT_RULES.items()
    }


@cache
def _get_related_words(substitute: str) -> frozenset[str]:
    singular = substitute.removesuffix('s')
    forms = () if ' ' in substitute else (substitute, substitute + 's', singular)
    return frozenset((*forms, *_RELATED_WORDS.get(substitute, _RELATED_WORDS.get(singular, ()))))


def _apply_replacement(text: str, replacement: Replacement) -> str:
    """Apply `replacement` to `text`, preserving letter case and correcting "a" or "an"."""
    prefix, original = text[: replacement.start], text[replacement.start : replacement.end]
    substitute = replacement.substitute
    if article := _TRAILING_ARTICLE_PATTERN.search(prefix):
        ending = ('N' if text.isupper() else 'n') if substitute[0] in 'aeiou' else ''
        prefix = prefix[: article.start() + 1] + ending + article[2]
    if original.isupper():
        substitute = substitute.upper()
    elif original[0].isupper():
        substitute = substitute[0].upper() + substitute[1:]
    return prefix + substitute + text[replacement.end :]

"""Templates that turn a predicate into text. `flip_expression` accepts all of their outputs."""

import re
from functools import lru_cache

from irvg_mm.generation.predicates import Predicate
from irvg_mm.language.class_names import format_category_name
from irvg_mm.language.lexicon import (
    DISTRIBUTIVE_QUANTIFIERS,
    NUMBER_WORDS,
    ORDINAL_WORDS,
    pluralize,
)

#: Semicolon-separated templates by family and variant. {noun} is the inflected category and {name}
#: the uninflected one. {value}, {rank} and {anchor} are fields of the predicate.
_TEMPLATE_TABLE = {
    'name': '{noun}; the {noun}; a {noun}',
    'position horizontal': """{value} {noun}; the {value} {noun}; {noun} on {value};
        {noun} on the {value}; the {noun} on the {value}; a {noun} on the {value} side;
        the {noun} to the {value}; {noun} {value}; the {noun} on the {value} of the picture""",
    'position vertical': """{value} {noun}; the {value} {noun}; {noun} at the {value};
        the {noun} at the {value}; a {noun} at the {value} of the picture""",
    'position middle': """middle {noun}; the middle {noun}; {noun} in middle;
        the {noun} in the middle; center {noun}; a {noun} in the center""",
    'order first': """{value}most {noun}; the {value}most {noun}; far {value} {noun};
        {noun} on the far {value}; the {noun} furthest to the {value};
        {noun} furthest to the {value}; first {noun} from the {value};
        a {noun} on the far {value}""",
    'order top': 'topmost {noun}; the topmost {noun}; highest {noun}; the highest {noun}',
    'order bottom': 'bottommost {noun}; the bottommost {noun}; lowest {noun}; the lowest {noun}',
    'order': """{rank} {noun} from the {value}; the {rank} {noun} from the {value};
        {rank} {noun} from {value}; {noun} {rank} from the {value}""",
    'size big': """big {noun}; the big {noun}; biggest {noun}; the biggest {noun};
        the largest {noun}; a large {noun}""",
    'size small': """small {noun}; the small {noun}; smallest {noun}; the smallest {noun};
        a small {noun}""",
    'colour': '{value} {noun}; the {value} {noun}; a {value} {noun}; the {noun} that is {value}',
    'colour person': """{noun} in {value}; the {noun} in {value}; a {noun} in {value};
        {noun} wearing {value}; the {noun} wearing {value}; a {noun} dressed in {value};
        the {noun} in a {value} top""",
    'relation horizontal': """{noun} {value} of {anchor}; {noun} {value} of the {anchor};
        the {noun} to the {value} of the {anchor}; a {noun} to the {value} of a {anchor};
        the {noun} on the {value} side of the {anchor}""",
    'relation top': """{noun} above {anchor}; the {noun} above the {anchor};
        a {noun} above a {anchor}""",
    'relation bottom': """{noun} below {anchor}; the {noun} below the {anchor};
        a {noun} below a {anchor}""",
    'relation near': """{noun} next to {anchor}; the {noun} next to the {anchor};
        a {noun} beside a {anchor}; the {noun} near the {anchor}; {noun} by the {anchor}""",
    # These follow a quantifier.
    'plural name': '{noun}',
    'plural position horizontal': '{noun} on the {value}; {noun} on the {value} side',
    'plural position vertical': '{noun} at the {value}',
    'plural colour': '{value} {noun}',
    'plural colour person': '{noun} in {value}; {noun} wearing {value}',
}
_TEMPLATES = {
    key: tuple(template.strip() for template in templates.split(';'))
    for key, templates in _TEMPLATE_TABLE.items()
}
_AXES = {'left': 'horizontal', 'right': 'horizontal', 'top': 'vertical', 'bottom': 'vertical'}
_UNCOUNTABLE_PATTERN = re.compile(r'(?:[^su]s|broccoli)$')
_VOWEL_SOUND_PATTERN = re.compile(r'[aeio]|u(?![a-z][aeiou]|sb)|hour')


@lru_cache(maxsize=2**16)
def get_templates(predicate: Predicate, is_person: bool = False) -> tuple[str, ...]:
    """Return the templates for `predicate`. With `is_person`, a color describes clothing."""
    variants = (
        predicate.value,
        _AXES.get(predicate.value),
        'first' if predicate.rank == 1 else None,
        'person' if is_person else None,
    )
    family = predicate.family if predicate.target_count == 1 else f'plural {predicate.family}'
    table_keys = (f'{family} {variant}' for variant in variants)
    templates = _TEMPLATES[next((key for key in table_keys if key in _TEMPLATES), family)]
    if predicate.target_count == 1:
        return templates
    quantifiers = get_quantifiers(format_category_name(predicate.category), predicate.target_count)
    return tuple(f'{quantifier} {template}' for quantifier in quantifiers for template in templates)


@lru_cache(maxsize=2**16)
def fill_template(template: str, predicate: Predicate) -> str:
    """Substitute `predicate` into `template`, and correct the indefinite articles."""
    name, tokens = format_category_name(predicate.category), template.split()
    slots = {
        '{noun}': name if predicate.target_count == 1 else inflect_noun(name, tokens[0]),
        '{name}': name,
        '{anchor}': format_category_name(predicate.anchor),
        '{rank}': ORDINAL_WORDS[predicate.rank - 1] if predicate.rank else '',
    }
    words = [slots.get(token) or token.replace('{value}', predicate.value) for token in tokens]
    for index, token in enumerate(tokens):
        if token == 'a':
            words[index] = _select_article(words[index + 1 : index + 3])
    return ' '.join(words)


def get_quantifiers(name: str, count: int) -> tuple[str, ...]:
    """Return the quantifiers for `count` objects called `name`; 0 means all of them."""
    if not count:
        # "The sheep" is not recognizable as a plural.
        definite_article = ['the'] if pluralize(name) != name else []
        return (*DISTRIBUTIVE_QUANTIFIERS, 'all', 'all the', *definite_article)
    number = NUMBER_WORDS[count - 1]
    return (f'the {number}', number, 'both' if count == 2 else f'all {number}')


def inflect_noun(name: str, quantifier: str) -> str:
    """Return `name` in the grammatical number that `quantifier` requires."""
    return name if quantifier in DISTRIBUTIVE_QUANTIFIERS else pluralize(name)


def _select_article(next_words: list[str]) -> str:
    if any(_UNCOUNTABLE_PATTERN.search(word) for word in next_words):
        return 'the'
    return 'an' if _VOWEL_SOUND_PATTERN.match(next_words[0]) else 'a'

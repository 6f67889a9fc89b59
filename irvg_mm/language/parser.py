"""Find the subject of an expression and the properties that it states.

`find_subject_mention` uses word lists and knows only the COCO categories. `parse_subject` uses
the part-of-speech tagger and accepts any noun.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import product, takewhile
from typing import NamedTuple

from irvg_mm.language.categories import (
    COCO_CATEGORIES,
    FRUIT_PREMODIFIERS,
    PARTITIVES,
    PHRASE_BOUNDARIES,
    TOKEN_PATTERN,
    Mention,
    find_mentions,
)
from irvg_mm.language.lexicon import (
    ARTICLES,
    COLORS,
    DIRECTIONS,
    DISTRIBUTIVE_QUANTIFIERS,
    ORDINALS,
    POSITION_SYNONYMS,
    POSITIONS,
    QUANTIFIERS,
    parse_words,
    pluralize,
)
from irvg_mm.language.tagging import tag_words

_PREMODIFIERS = COLORS | FRUIT_PREMODIFIERS | parse_words('large little small young')
_NON_PARTICIPLES = parse_words('building ceiling clothing dining king living looking parking thing')
_PART_NOUNS = parse_words("""
    arm arms butt cushion ear face foot hand handle hands head leg legs neck pillow shirt tail tire
    wheel window wing
""")
#: Words that select among instances of a class, and so are not part of a class name.
_SELECTORS = POSITIONS | ORDINALS | QUANTIFIERS
_SELECTORS |= parse_words("""
    big bigger biggest closest far farthest furthest highest large larger largest little lowest
    nearest next one ones small smaller smallest tiny lies lie stands stand sits lying standing
""")
#: Verbs that the tagger mistakes for nouns at the start of a text.
_IMPERATIVES = parse_words('find show locate select pick mark point highlight detect grab get give')
_COLLECTIVE_NOUNS = parse_words('bunch couple group pair piece row set')

#: Words which imply that the target is a person.
_PERSON_ATTRIBUTES = parse_words("""
    arm beard blond blonde coat dress glasses hair hand hat helmet hoodie jacket jeans jersey pants
    shirt shorts sleeve suit sweater sweatshirt tshirt uniform vest wearing
""")
_ANIMALS = COCO_CATEGORIES[COCO_CATEGORIES.index('bird') : COCO_CATEGORIES.index('giraffe') + 1]
_FOODS = COCO_CATEGORIES[COCO_CATEGORIES.index('bowl') : COCO_CATEGORIES.index('cake') + 1]
_CATEGORIES_BY_HYPERNYM = {
    'animal': _ANIMALS,
    'vehicle': ('car', 'truck', 'bus'),
    **dict.fromkeys(('food', 'plate', 'dish', 'bread', 'fruit'), _FOODS),
    **dict.fromkeys(('one', 'thing', 'object', 'item'), COCO_CATEGORIES),
}
#: The keys of `TargetDescription.position_ranks`.
RANKED_POSITIONS = (*DIRECTIONS, 'front', 'back', 'middle')
_POSITION_WORDS = POSITION_SYNONYMS | {
    'front': ('front', 'closest', 'nearest', 'foreground', 'closer'),
    'back': ('back', 'background', 'rear'),
}
#: Position words that do not denote an image position: "his left hand", "in front of", "tank top".
_NON_POSITION_PATTERN = re.compile(
    r'\b(?:(?:his|her|its|their|facing|looking) (?:left|right|back)|(?:front|top|back|middle) of'
    r'|(?:left|right) (?:side )?of(?! (?:the )?(?:pic|photo|image|frame|screen))|back (?:to|turned)'
    r'|(?:tank|white|black|red|blue|pink|green) top|right (?:behind|next|in front|there))\b'
)
_RANK_BY_ORDINAL = {'second': 1, '2nd': 1, 'third': 2, '3rd': 2}
_BASIC_COLORS = {'gray': 'grey', 'silver': 'grey', 'tan': 'brown', 'navy': 'blue', 'dark': 'black'}

_pluralize_cached = lru_cache(maxsize=4096)(pluralize)


def find_subject_mention(text: str) -> Mention | None:
    """Return the mention that `text` refers to, or None if it is unclear or not in COCO."""
    mentions = find_mentions(text)
    if not mentions:
        return None
    mention = mentions[0]
    prefix = TOKEN_PATTERN.findall(text[: mention.start].lower())
    if prefix[:2] in (['there', 'is'], ['this', 'is'], ['there', 'are'], ['it', 'is']):
        del prefix[:2]
    for index, word in enumerate(prefix):
        if word == 'of' and index and prefix[index - 1] in PARTITIVES:
            continue
        # A participle modifies the mention in "the sitting man", but not in "hand holding fork".
        is_transitive = word.endswith('ing') and index and prefix[index - 1] not in _PREMODIFIERS
        if word in PHRASE_BOUNDARIES - {','} or (is_transitive and word not in _NON_PARTICIPLES):
            return None
    # In "the waiter's tray" and "bike wheel" the subject is the second noun.
    suffix = TOKEN_PATTERN.findall(text[mention.end :].lower())
    return None if suffix and (suffix[0] == 's' or suffix[0] in _PART_NOUNS) else mention


@lru_cache(maxsize=4096)
def find_subject_category(text: str) -> str | None:
    """Return the category of `find_subject_mention(text)`, or None."""
    mention = find_subject_mention(text)
    return mention.category if mention else None


class Subject(NamedTuple):
    """The lowercase noun phrase that an expression refers to.

    Attributes:
        names: The phrase with its adjective, if any, and without: "cracked pipe", "pipe".
        words: All words of the expression, except a leading imperative.
    """

    names: tuple[str, ...]
    words: tuple[str, ...]

    def match_classes(self, classes: Collection[str]) -> list[str]:
        """Return those of the singular `classes` that the subject names, most specific first."""
        pairs = product(self.names, classes)
        return [name for phrase, name in pairs if phrase in (name, _pluralize_cached(name))]

    def is_exhaustive(self, class_name: str, *, is_absent: bool) -> bool:
        """Return whether the expression covers all of `class_name`: "the pipe", "every pipe"."""
        determiners = [*takewhile((QUANTIFIERS | ARTICLES).__contains__, self.words)]
        noun_phrase = ' '.join(self.words[len(determiners) :])
        if noun_phrase not in (class_name, _pluralize_cached(class_name)):
            return False
        if is_absent:  # "two pipes" can be absent because there is exactly one
            return {*determiners} <= {*ARTICLES, 'all', *DISTRIBUTIVE_QUANTIFIERS}
        return bool(determiners) and determiners[0] not in ('a', 'an')


@lru_cache(maxsize=65536)
def parse_subject(text: str) -> Subject:
    """Return the first run of nouns in `text`, or the run after a possessive ("the dog's tail")."""
    words = [word for word in tag_words(text.lower()) if word.text != '.']
    if len(words) > 2 and words[0].text in _IMPERATIVES and not words[1].is_noun:
        del words[0]
    adjective, nouns = '', list[str]()
    for word in words:
        can_name_class = word.text not in _SELECTORS and word.text[0].isalnum()
        if word.tag == 'POS' or (word.text == 'of' and _COLLECTIVE_NOUNS.intersection(nouns[-1:])):
            adjective, nouns = '', []
        elif word.is_noun and can_name_class:
            nouns.append(word.text)
        elif nouns:
            break
        else:
            adjective = word.text if can_name_class and word.tag in ('JJ', 'VBN', 'VBD') else ''
    names = ([' '.join([adjective, *nouns])] if adjective else []) + [' '.join(nouns)]
    return Subject(tuple(names) if nouns else (), tuple(word.text for word in words))


class ColorMention(NamedTuple):
    """The `name` of a basic color, and the character span `text[start:end]` that names it."""

    name: str
    start: int
    end: int


class TargetDescription(NamedTuple):
    """The properties of an expression's target that box annotations can verify.

    Attributes:
        text: The expression.
        subject: The mention of the target's category, if there is one.
        categories: The COCO categories that the target can have.
        position_ranks: For each stated position, the target's zero-based rank in that direction.
        context_categories: The other COCO categories that the expression mentions.
        color: The first color in the expression, if it describes the target.
    """

    text: str
    subject: Mention | None
    categories: tuple[str, ...]
    position_ranks: dict[str, int]
    context_categories: frozenset[str]
    color: ColorMention | None


def parse_target_description(text: str, color_names: Collection[str]) -> TargetDescription:
    """Parse the lowercase `text`, mapping shades such as "navy" to the basic `color_names`."""
    words, mentions = re.findall(r'\w+', text), find_mentions(text)
    if subject := find_subject_mention(text):
        categories: tuple[str, ...] = (subject.category,)
    elif _PERSON_ATTRIBUTES.intersection(words):
        categories = ('person',)
    else:
        default = (mentions[0].category,) if mentions else COCO_CATEGORIES
        categories = next(filter(None, map(_CATEGORIES_BY_HYPERNYM.get, words)), default)
    context = [mention for mention in mentions if mention.category not in categories]

    remaining_words = set(_NON_POSITION_PATTERN.sub(' ', text).split())
    rank = next((_RANK_BY_ORDINAL[word] for word in words if word in _RANK_BY_ORDINAL), 0)
    positions = (name for name in RANKED_POSITIONS if remaining_words & {*_POSITION_WORDS[name]})
    ranks = dict.fromkeys(positions, rank)

    color = None
    color_regex = '|'.join([*color_names, *_BASIC_COLORS])
    if match := re.search(rf'\b(?:(?:light|dark|bright) )?({color_regex})\b', text):
        is_category = any(mention.start <= match.start(1) < mention.end for mention in mentions)
        describes_context = any(mention.start <= match.end() + 1 for mention in context)
        if not (is_category or describes_context):
            color = ColorMention(_BASIC_COLORS.get(match[1], match[1]), *match.span())
    context_categories = frozenset(mention.category for mention in context)
    return TargetDescription(text, subject, categories, ranks, context_categories, color)

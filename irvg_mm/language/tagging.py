"""Part-of-speech tagging of referring expressions, with character offsets.

NLTK and TextBlob take a second to import, so they are imported on first use.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from irvg_mm.errors import InputError
from irvg_mm.language.lexicon import (
    AUXILIARIES,
    COLORS,
    COPULAS,
    ORDINALS,
    POSITIONS,
    VERBS,
    parse_words,
)

if TYPE_CHECKING:
    from nltk.tag import PerceptronTagger
    from nltk.tokenize import NLTKWordTokenizer

# TextBlob's lexicon has each word's most frequent tag in newspapers, where "left" and "bear" are
# verbs. These lists correct it for image descriptions.
_NOUNS = parse_words("""
    awning bear bears bedding bowl building ceiling clothing curb drawing dressing drink duck
    faces filling frosting handle handles icing leaves mirror mirrors monitor monitors painting
    railing ram sail sign sink sinks skate skates sprinkles stem stems stop strap stuffing tie
    topping tote tracks train watch wrap
""")
_ADJECTIVES = parse_words("""
    checkered close closed farther haired hooded inflatable sleeved sleeveless stripey
""")
#: Words that are nouns or adjectives by context: "an orange", but "orange cat".
_NOMINAL_ADJECTIVES = COLORS | POSITIONS
_NOMINAL_ADJECTIVES |= parse_words("""
    brunette cherry compact concrete convertible female human lime liquid male mobile net olive
    orange ostrich oval peach pedestrian platter remote sectional tabby teen
""")
_TAG_OVERRIDES = {
    **dict.fromkeys(_NOMINAL_ADJECTIVES | ORDINALS | _ADJECTIVES, 'JJ'),
    **{word: 'NNS' if word.endswith('s') else 'NN' for word in _NOUNS},
}
_WORDS_BEFORE_VERB = parse_words("i you we they he she who n't not cannot")
_WORDS_AFTER_MODAL = VERBS | parse_words("be n't not barely only")
_PRENOMINAL_TAGS = parse_words('DT PRP$ POS JJ JJR JJS')


class TaggedWord(NamedTuple):
    """A token's `text`, its Penn Treebank `tag`, and its character span `start:end`."""

    text: str
    tag: str
    start: int
    end: int

    @property
    def is_noun(self) -> bool:
        """Whether the tag is one of the noun tags."""
        return self.tag.startswith('NN')


def tag_words(text: str, tagger: str = 'pattern') -> tuple[TaggedWord, ...]:
    """Tokenize `text` with NLTK and tag each token.

    Args:
        text: The expression. Punctuation and clitics ("'s", "n't") are separate tokens.
        tagger: `'pattern'` is TextBlob's lexicon, corrected for image descriptions. It needs no
            download and tags ambiguous words as nouns. `'perceptron'` is NLTK's unmodified
            tagger, whose data must be installed.
    """
    if tagger not in _TAGGERS:
        raise InputError(f'unknown tagger {tagger!r}: expected {" or ".join(map(repr, _TAGGERS))}')
    # NLTK rewrites straight double quotes and ignores curly apostrophes. These replacements
    # preserve the length, so that offsets remain valid in `text`.
    normalized = text.replace('\u2019', "'").replace('"', '\u201d').replace("''", '\u201d\u201d')
    tokens = _load_tokenizer().tokenize(normalized)
    words = []
    end = 0
    for token, tag in zip(tokens, _TAGGERS[tagger](tokens), strict=True):
        start = normalized.index(token, end)
        end = start + len(token)
        words.append(TaggedWord(text[start:end], tag, start, end))
    return tuple(words)


def _tag_with_lexicon(tokens: Sequence[str]) -> list[str]:
    # Pad both ends, so that every token has two neighbors.
    words = ['', *(token.lower() for token in tokens), '']
    tags = [_look_up_tag(word) for word in words]
    # Right to left, because a word is a modifier only if a noun follows it.
    noun_follows = False
    for index in range(len(tokens), 0, -1):
        tags[index] = _disambiguate_tag(words, tags, index, noun_follows)
        if tags[index].startswith('NN'):
            # In "orange bottom left", "orange" does not modify the trailing position.
            noun_follows = words[index] not in POSITIONS
        elif tags[index] in ('CC', ','):
            noun_follows = noun_follows and tags[index + 1].startswith('JJ')
        elif not tags[index].startswith('JJ'):
            noun_follows = noun_follows and tags[index] in ('VBN', 'VBD')
    return tags[1:-1]


def _look_up_tag(word: str) -> str:
    if word in _TAG_OVERRIDES:
        return _TAG_OVERRIDES[word]
    if not any(map(str.isalnum, word)):
        return _load_pattern_lexicon().get(word, 'SYM')
    if word.isdecimal():
        return 'CD'
    if word[:-2].isdecimal() and word.endswith(('st', 'nd', 'rd', 'th')):
        return 'JJ'
    if len(word) == 1 and word not in 'ai':
        return 'NN'
    tags = _load_pattern_lexicon().get(word, 'NN').split('|')
    return tags[0] if {'NN', 'NNP', 'FW'}.isdisjoint(tags) else 'NN'


def _disambiguate_tag(
    words: Sequence[str], tags: Sequence[str], index: int, noun_follows: bool
) -> str:
    """Return the tag at `index`, given final `tags` to its right and lexicon tags to its left."""
    previous_word, word, next_word = words[index - 1 : index + 2]
    previous_tag, tag, next_tag = tags[index - 1 : index + 2]
    if word in AUXILIARIES or word in VERBS:
        return tag
    is_noun = False
    if tag in ('VB', 'VBP', 'VBZ'):
        is_noun = previous_word not in _WORDS_BEFORE_VERB
    elif tag == 'MD':
        is_modal = previous_word in _WORDS_BEFORE_VERB or next_word in _WORDS_AFTER_MODAL
        is_noun = word == 'can' and not is_modal
    elif word == 'one':
        is_noun = not noun_follows or previous_tag.startswith('JJ')
    elif word in _NOMINAL_ADJECTIVES:
        # In "top left", the first position modifies the second.
        noun_follows |= word in POSITIONS and next_word in POSITIONS
        is_noun = not noun_follows and previous_word not in COPULAS
    elif tag.startswith('JJ'):
        can_be_head = previous_tag in _PRENOMINAL_TAGS | {'IN', 'TO'} or not previous_word
        noun_follows |= next_tag in ('VBG', 'TO') or next_word in POSITIONS
        is_noun = can_be_head and not noun_follows
    elif tag.startswith('VB'):
        can_be_head = previous_tag in _PRENOMINAL_TAGS and previous_word not in _NOMINAL_ADJECTIVES
        is_noun = can_be_head and not noun_follows
    if is_noun:
        return 'NNS' if tag == 'VBZ' else 'NN'
    return tag


def _tag_with_perceptron(tokens: Sequence[str]) -> list[str]:
    return [tag for _, tag in _load_perceptron().tag(tokens)]


_TAGGERS: dict[str, Callable[[Sequence[str]], list[str]]] = {
    'pattern': _tag_with_lexicon,
    'perceptron': _tag_with_perceptron,
}


@cache
def _load_tokenizer() -> 'NLTKWordTokenizer':
    """Return the tokenizer of `nltk.word_tokenize(preserve_line=True)`, which needs no data."""
    from nltk.tokenize import NLTKWordTokenizer

    return NLTKWordTokenizer()


@cache
def _load_pattern_lexicon() -> Mapping[str, str]:
    from textblob.en import lexicon

    return dict(lexicon.items())


@cache
def _load_perceptron() -> 'PerceptronTagger':
    from nltk.tag import PerceptronTagger

    try:
        return PerceptronTagger()
    except LookupError:
        raise InputError(
            "the data of tagger 'perceptron' is not installed: run `python -m nltk.downloader "
            "averaged_perceptron_tagger_eng`, or use tagger 'pattern'"
        ) from None

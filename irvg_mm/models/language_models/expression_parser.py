"""A rule-based parser for expressions about the custom classes of `OwnClassesIRVG`.

It uses only tensor operations, so that it is exported with the model.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.language.lexicon import (
    DIRECTIONS,
    NUMBER_WORDS,
    ORDINAL_WORDS,
    POSITION_SYNONYMS,
    find_singular_forms,
    pluralize,
)
from irvg_mm.models.language_models.open_word_encoder import OpenWordEncoder

#: The columns of `ParsedExpressions.directions` and `ParsedExpressions.relations`.
SPATIAL_TERMS = (*DIRECTIONS, 'middle', 'big', 'small', 'nearest', 'near')
_FARTHEST_PHRASES = 'farthest from, furthest from, farthest away from, furthest away from'
#: The comma-separated phrases that set each feature, in addition to `POSITION_SYNONYMS`.
_PHRASES_BY_FEATURE = {
    'left': 'left most, left-most, left hand',
    'right': 'right most, right-most, right hand',
    'top': 'uppermost, highest, higher, above',
    'bottom': 'bottommost, lowermost, lowest, below, under, beneath',
    'middle': 'central',
    'big': 'big, bigger, biggest, large, larger, largest',
    'small': 'small, smaller, smallest, little, tiny',
    'nearest': f'nearest, closest, {_FARTHEST_PHRASES}',
    'near': 'near, next, beside, by, close',
    'is_ordinal': f"""leftmost, left most, left-most, rightmost, right most, right-most, topmost,
        uppermost, highest, bottommost, lowermost, lowest, far, furthest, farthest, nearest,
        closest, from, last, {_FARTHEST_PHRASES}""",
    'is_reversed': f'last, {_FARTHEST_PHRASES}',
    'is_universal': 'every, each, all',
    'is_partitive': 'of, among',
    'is_negation': 'not, no, without, except',
    'is_stop_word': """the, a, an, on, in, at, to, side, corner, that is, picture, photo, image,
        frame, scene, edge, find, show, show me, locate, select, point, where is, where are""",
}
#: The words for the values 1, 2, ... of each numeric feature.
_NUMERALS = (
    ('rank', ORDINAL_WORDS[:6]),
    ('rank', ('1st', '2nd', '3rd', '4th', '5th', '6th')),
    ('count', NUMBER_WORDS),
    ('count', tuple('123456789')),
)
_KEYWORD_FEATURES = (*_PHRASES_BY_FEATURE, 'rank', 'count')
#: `class` is the one-based class index, or 0.
_FEATURES = (*_KEYWORD_FEATURES, 'is_plural', 'class')
_PHRASE_PAD_ID, _TEXT_PAD_ID = -1, -2


class ParsedExpressions(NamedTuple):
    """The parse results of N expressions of L tokens. S is the number of `SPATIAL_TERMS`."""

    has_class: Tensor  # (N,), whether it names a class and has no negation
    subject: Tensor  # (N,), the index of the first class that it names
    anchor: Tensor  # (N,), the index of the second class ("dog" in "cat by the dog"), or -1
    directions: Tensor  # (N, S), multi-hot terms for the subject relative to the image
    relations: Tensor  # (N, S), multi-hot terms for the subject relative to the anchor
    is_ordinal: Tensor  # (N,), whether the terms only rank the instances, as "leftmost" does
    is_reversed: Tensor  # (N,), whether the ranking is reversed, as by "last"
    is_plural: Tensor  # (N,)
    rank: Tensor  # (N,), one-based
    target_count: Tensor  # (N,), the stated number of targets, or 0
    subject_mask: Tensor  # (N, L), the tokens of the subject's name
    condition_mask: Tensor  # (N, L), the tokens of the spatial terms and the anchor
    count_mask: Tensor  # (N, L), the tokens of the rank and the count
    unparsed_mask: Tensor  # (N, L), `unknown_mask | tail_mask`, left to the base model to score
    unknown_mask: Tensor  # (N, L), the unparsed tokens that match no phrase
    tail_mask: Tensor  # (N, L), the unparsed tokens after the subject


class ExpressionParser(nn.Module):
    """Parses token IDs by longest match against keywords and class names. It has no parameters.

    Parsing stops at the first unknown word after the subject, as in "the man with his left hand
    up". A direction between the subject and that word may modify the word, so it sets
    `is_ordinal`: it ranks the instances instead of constraining their position.

    Args:
        classes: The class names, in label order.
        text_tower: The text encoder whose tokenizer produces the inputs.
    """

    phrase_tokens: Tensor
    phrase_features: Tensor
    ends_word: Tensor
    is_alphanumeric: Tensor

    def __init__(self, classes: Sequence[str], text_tower: OpenWordEncoder) -> None:
        super().__init__()
        tokenizer = text_tower.tokenizer
        unknown_id = tokenizer.token_to_id('[UNK]')
        vocabulary: dict[tuple[int, ...], dict[str, int]] = {}
        for phrase, features in _iter_vocabulary(classes):
            tokens = tuple(tokenizer.encode(phrase).ids[1:-1])
            if tokens and unknown_id not in tokens:
                vocabulary[tokens] = vocabulary.get(tokens, {}) | features
        class_ids = {features.get('class') for features in vocabulary.values()}
        for class_id, name in enumerate(classes, 1):
            if class_id not in class_ids:
                raise InputError(
                    f'the text tower cannot tell the class {name!r} from other words: its tokens '
                    "are unknown or equal to another class's"
                )
        max_length = max(map(len, vocabulary))
        buffers = {
            'phrase_tokens': [
                ids + (_PHRASE_PAD_ID,) * (max_length - len(ids)) for ids in vocabulary
            ],
            'phrase_features': [
                [features.get(name, 0) for name in _FEATURES] for features in vocabulary.values()
            ],
            'ends_word': text_tower.ends_word.tolist(),
            'is_alphanumeric': text_tower.is_alphanumeric.tolist(),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, tokens: Tensor, padding: Tensor) -> ParsedExpressions:
        """Parse the (N, L) token IDs `tokens`, given the (N, L) mask `padding`."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        token_features, phrase_starts = self._match_phrases(tokens, positions)
        features = dict(zip(_FEATURES, token_features.unbind(2), strict=True))
        starts_phrase = phrase_starts == positions

        # A class name that is also a keyword, such as "top", is a class only as the first noun.
        is_name = features['class'] > 0
        is_keyword = token_features[..., : len(_KEYWORD_FEATURES)].amax(2) > 0
        precedes_name = F.pad((is_name & starts_phrase).long(), (0, 1))[:, 1:] > 0
        is_noun = is_name & ~(is_keyword & precedes_name)
        is_class = is_noun & ~(is_keyword & ((is_noun & starts_phrase).long().cumsum(1) > 1))
        mention_counts = (is_class & starts_phrase).long().cumsum(1)
        subject_mask = is_class & (mention_counts == 1)
        after_subject = (mention_counts > 0) & ~subject_mask
        unknown_mask = self.is_alphanumeric[tokens] & ~padding & (phrase_starts < 0)
        stops_parsing = after_subject & (unknown_mask | (mention_counts > 1) & ~is_class)
        tail_mask = stops_parsing.long().cumsum(1) > 0
        unparsed_mask = unknown_mask | tail_mask
        anchor_mask = is_class & (mention_counts == 2) & ~unparsed_mask
        relation_mask = after_subject & anchor_mask.any(1, keepdim=True)
        keyword_mask = ~unparsed_mask & ~is_class
        prefix_mask = keyword_mask & (mention_counts == 0)

        def pool_feature(name: str, mask: Tensor = keyword_mask) -> Tensor:
            """Return the maximum (N,) of the feature `name` over the tokens in `mask` (N, L)."""
            return (features[name] * mask).amax(1)

        terms = token_features[..., : len(SPATIAL_TERMS)] * keyword_mask[..., None]
        subject, count = pool_feature('class', subject_mask), pool_feature('count', prefix_mask)
        # "The leftmost of the cups" is one cup.
        is_partitive = pool_feature('is_partitive', prefix_mask)
        is_plural = pool_feature('is_plural', subject_mask) > is_partitive
        has_trailing_term = (terms * after_subject[..., None] > 0).flatten(1).any(1)
        has_ambiguous_term = (unknown_mask & tail_mask).any(1) & has_trailing_term
        return ParsedExpressions(
            has_class=(subject > 0) & (pool_feature('is_negation', ~is_class) == 0),
            subject=(subject - 1).clamp(min=0),
            anchor=pool_feature('class', anchor_mask) - 1,
            directions=(terms * ~relation_mask[..., None]).amax(1).float(),
            relations=(terms * relation_mask[..., None]).amax(1).float(),
            is_ordinal=(pool_feature('is_ordinal') + pool_feature('rank') > 0) | has_ambiguous_term,
            is_reversed=pool_feature('is_reversed') > 0,
            is_plural=is_plural | (pool_feature('is_universal', prefix_mask) > 0) | (count > 1),
            rank=pool_feature('rank').clamp(min=1),
            target_count=count,
            subject_mask=subject_mask,
            condition_mask=(terms.amax(2) > 0) | anchor_mask,
            count_mask=(features['rank'] + features['count'] > 1) & keyword_mask,
            unparsed_mask=unparsed_mask,
            unknown_mask=unknown_mask,
            tail_mask=tail_mask,
        )

    def _match_phrases(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's phrase features (N, L, F) and phrase start (N, L), or 0 and -1."""
        max_length = self.phrase_tokens.shape[1]
        window_indices = positions[:, None] + torch.arange(max_length, device=tokens.device)
        windows = F.pad(tokens, (0, max_length), value=_TEXT_PAD_ID)[:, window_indices]
        valid_mask = self.phrase_tokens != _PHRASE_PAD_ID
        mismatches = ((windows[:, :, None] != self.phrase_tokens) & valid_mask).long().sum(3)
        starts_word = F.pad(self.ends_word[tokens].long(), (1, 0))[:, :-1]
        match_lengths = (mismatches == 0) * valid_mask.long().sum(1) * starts_word[..., None]
        lengths, phrase_ids = match_lengths.max(2)
        # (N, token, start): whether the phrase that begins at `start` covers `token`.
        ends = (positions + lengths)[:, None]
        covers = (positions <= positions[:, None]) & (positions[:, None] < ends)
        starts, is_matched = covers.long().argmax(2), covers.any(2)
        features = self.phrase_features[phrase_ids.gather(1, starts)] * is_matched[..., None]
        return features, torch.where(is_matched, starts, -1)


def _iter_vocabulary(classes: Sequence[str]) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield each keyword and each form of the `classes`, with the features that it sets."""
    for feature, phrases in _PHRASES_BY_FEATURE.items():
        for phrase in (*POSITION_SYNONYMS.get(feature, ()), *phrases.split(',')):
            yield phrase.strip(), {feature: 1}
    for feature, words in _NUMERALS:
        yield from ((word, {feature: value}) for value, word in enumerate(words, 1))
    yield 'both', {'count': 2}
    # Later forms override earlier ones, so a class "glasses" overrides the plural of "glass".
    for forms_by_class, is_plural in (
        ([find_singular_forms(name) for name in classes], 0),
        ([[pluralize(name)] for name in classes], 1),
        ([[name] for name in classes], 0),
    ):
        for class_id, forms in enumerate(forms_by_class, 1):
            for form, separator in product(forms, ' -_'):
                yield form.replace(' ', separator), {'class': class_id, 'is_plural': is_plural}

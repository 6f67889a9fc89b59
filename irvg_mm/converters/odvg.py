"""ODVG, the JSON Lines format of Open-GroundingDino and MM-Grounding-DINO."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from irvg_mm.converters.base import Conversion, ConversionSummary, Row, SkippedItem, make_row
from irvg_mm.converters.readers import Entry, wrap_schema_errors
from irvg_mm.errors import InputError
from irvg_mm.records.io import raise_on_error, scan_jsonl
from irvg_mm.utils.text import quote_value

_SCHEMA = 'an object with filename and one of grounding, referring and detection'

# Captions such as "man throw frisbee" are too terse to parse, so word lists identify their head.
_POSES = (
    'standing|sitting|lying|laying|walking|running|sleeping|smiling|leaning|kneeling|flying|parked'
)
_MODIFIER = re.compile(
    r'(?:left|right|top|bottom|front|back|upper|lower|middle)(?:most)?|cent(?:er|re)|very|most'
    r'|(?:small|tall|short|long|young|old|dark|light|high|low|near)(?:er|est)?|far|farthest'
    r'|big(?:ger|gest)?|large[rs]?t?|close(?:r|st)|furthest|little|tiny|huge|first|second|third'
    r'|fourth|last|red|orange|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y|silver|gold'
    rf'|blonde?|bald|striped|empty|full|open|closed|glass|wooden|metal|plastic|{_POSES}'
)
_DETERMINER = re.compile(r'\s*(?:(?:the|an?|this|that)\s+)?')
_RELATIONS = (
    'who|that|which|of|in|on|at|to|by|from|with|without|near|next|beside|behind|under|over|above'
    '|below|between|inside|against|closest|nearest|farthest|furthest|wearing|holding|carrying'
    '|riding|facing|looking'
)
_END_OR_POSTMODIFIER = re.compile(rf'[\s.]*$|\s+(?:{_RELATIONS}|{_POSES})(?![\w-])')
_PHRASE_BOUNDARY = re.compile(
    rf'{_RELATIONS}|the|an?|and|or|is|are|has|have|what|for|into|past|.*,'
)
_PHRASE_GAP = rf',?\s+(?:(?!(?:{_RELATIONS})\s)[\w-]+,?\s+){{0,4}}?'  # up to four modifiers
_POSSESSIVE_OR_LIST = re.compile(r"['\u2019-]|\s*(?:,\s*\S|(?:and|or)\b)")
_MULTIPLE_CLAUSES = re.compile(r'[.;!]\s+\S|\?|\bwhile\b')


class _Phrase(NamedTuple):
    """A text with its xyxy boxes and its character spans in the caption."""

    text: str
    boxes: list[Sequence[float]]
    spans: Sequence[object] | None = None
    repeat_count: int = 1  # The number of identical regions, each of which produces a record.
    original_text: str = ''  # Set if `text` was replaced by the caption.


def convert(source: Path, output: Path) -> Conversion:
    """Convert the ODVG file `source` in two streaming passes."""
    summary = ConversionSummary()
    return Conversion(_iter_rows(source, summary.notes), summary=summary)


def _iter_rows(source: Path, notes: list[str]) -> Iterator[Row]:
    ambiguous_keys = _find_ambiguous_keys(source)
    replaced_count, example = 0, ''

    def parse_line(entry: Any, path: str, line: int) -> list[Row]:
        nonlocal replaced_count, example
        rows: list[Row] = []
        with wrap_schema_errors(f'{path}:{line}', _SCHEMA):
            image, size = entry['filename'], (entry.get('width'), entry.get('height'))
            for phrase in _iter_phrases(entry, ambiguous_keys):
                if isinstance(phrase, SkippedItem):
                    rows.append(phrase)
                    continue
                rows += [make_row(image, phrase.text, phrase.boxes, *size)] * phrase.repeat_count
                if phrase.original_text not in ('', phrase.text):
                    replaced_count += phrase.repeat_count
                    example = example or (
                        f'{quote_value(phrase.original_text)} by {quote_value(phrase.text)}'
                    )
        return rows or [SkippedItem('image without regions', image)]

    yield from chain.from_iterable(raise_on_error(scan_jsonl(source, parse_line)))
    if replaced_count:
        notes.append(f'replaced {replaced_count:,} (head phrase by its caption), such as {example}')


def _find_ambiguous_keys(source: Path) -> set[int]:
    """Return the keys of the phrases that refer to different boxes of one image."""

    def parse_line(entry: Any, path: str, line: int) -> list[tuple[int, int]]:
        with wrap_schema_errors(f'{path}:{line}', _SCHEMA):
            phrases = _group_regions(entry['grounding']['regions']) if 'grounding' in entry else []
            return [
                (_hash_phrase(entry, phrase), hash(frozenset(phrase.boxes))) for phrase in phrases
            ]

    first_box_hashes: dict[int, int] = {}
    return {
        key
        for pairs in scan_jsonl(source, parse_line)
        if not isinstance(pairs, InputError)  # The second pass raises errors in line order.
        for key, box_hash in pairs
        if first_box_hashes.setdefault(key, box_hash) != box_hash
    }


def _hash_phrase(entry: Entry, phrase: _Phrase) -> int:
    """Return a key for (image, text). A hash avoids keeping all texts in memory."""
    return hash((entry['filename'], str(phrase.text).casefold()))


def _iter_phrases(entry: Entry, ambiguous_keys: set[int]) -> Iterator[_Phrase | SkippedItem]:
    if 'referring' in entry:
        for region in entry['referring']:
            texts = region['phrase']
            for text in texts if isinstance(texts, list) else [texts]:
                yield _Phrase(text, _get_boxes(region))
    elif 'grounding' in entry:
        yield from _iter_caption_phrases(entry, ambiguous_keys)
    elif 'detection' in entry:
        yield from _group_regions(entry['detection']['instances'], 'category')
    else:
        raise InputError(f'expected {_SCHEMA}')


def _iter_caption_phrases(
    entry: Entry, ambiguous_keys: set[int]
) -> Iterator[_Phrase | SkippedItem]:
    """Yield the phrases of a caption, replacing a sole or ambiguous head phrase by the caption.

    Files derived from referring expressions mark only the head, which does not identify the target.
    """
    caption = entry['grounding'].get('caption') or ''
    phrases = _group_regions(entry['grounding']['regions'])
    key_counts = Counter(_hash_phrase(entry, phrase) for phrase in phrases)
    for phrase in phrases:
        key = _hash_phrase(entry, phrase)
        is_ambiguous = key in ambiguous_keys
        if not caption or (len(phrases) > 1 and not is_ambiguous):
            yield phrase
        elif key_counts[key] == 1 and _is_caption_head(phrase, caption, is_ambiguous):
            yield phrase._replace(text=caption, original_text=phrase.text)
        elif is_ambiguous and phrase.text != caption:
            yield SkippedItem('ambiguous phrase', entry['filename'], phrase.text)
        else:
            yield phrase


def _is_caption_head(phrase: _Phrase, caption: str, is_ambiguous: bool) -> bool:
    """Return whether `phrase` is the head of `caption`, as "man" is of "the tall man by the car".

    The test is looser if `is_ambiguous`, because the caption is then likely to identify the
    object: any word may follow the phrase, and one unknown word may precede it.
    """
    span = _find_phrase_span(phrase, caption)
    if span is None or _MULTIPLE_CLAUSES.search(caption):
        return False
    start, end = span
    prefix, suffix = _DETERMINER.sub('', caption[:start].lower(), count=1), caption[end:].lower()
    if _POSSESSIVE_OR_LIST.match(suffix):
        return False
    unknown_words = [word for word in prefix.split() if not _MODIFIER.fullmatch(word)]
    if is_ambiguous:
        return len(unknown_words) <= 1 and not any(map(_PHRASE_BOUNDARY.fullmatch, unknown_words))
    return not unknown_words and bool(_END_OR_POSTMODIFIER.match(suffix))


def _find_phrase_span(phrase: _Phrase, caption: str) -> tuple[int, int] | None:
    """Return the span of `phrase` in `caption`. A discontinuous one ends before any relation."""
    if not (words := (phrase.text or '').split()):
        return None
    first, *others = (rf'(?<!\w){re.escape(word)}(?!\w)' for word in words)
    starts = [span[0] for span in phrase.spans or () if isinstance(span, list) and span]
    candidates = []
    for match in re.finditer(first, caption, re.IGNORECASE):
        (start, end), missing_count = match.span(), len(others)
        for word in others:
            if not (continuation := re.match(_PHRASE_GAP + word, caption[end:], re.IGNORECASE)):
                break
            end, missing_count = end + continuation.end(), missing_count - 1
        candidates.append((start not in starts, missing_count, end - start, start, end))
    return min(candidates)[-2:] if candidates else None


def _group_regions(regions: Iterable[Entry], text_key: str = 'phrase') -> list[_Phrase]:
    """Merge the regions that have the same text and the same spans into one phrase."""
    groups: dict[tuple[str, str], _Phrase] = {}
    for region in regions:
        text, spans = region[text_key], region.get('tokens_positive')
        if isinstance(text, list):  # The pieces of one phrase, unlike a list under 'referring'.
            text = ' '.join(text)
        group = groups.setdefault((text, str(spans)), _Phrase(text, [], spans))
        group.boxes.extend(_get_boxes(region))
    phrases = []
    for group in groups.values():
        boxes: list[Sequence[float]] = list(dict.fromkeys(map(tuple, group.boxes)))
        # A repeated box is a duplicate record, not a second target.
        repeat_count = len(group.boxes) if len(boxes) == 1 else 1
        phrases.append(_Phrase(group.text, boxes, group.spans, repeat_count))
    return phrases


def _get_boxes(region: Entry) -> list[Sequence[float]]:
    bbox = region['bbox']
    is_nested = isinstance(bbox, list) and all(isinstance(box, list) for box in bbox)
    return bbox if is_nested else [bbox]

"""Formats prediction lines (the JSON objects of `irvg predict`) as human-readable text."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from irvg_mm.utils.text import escape_unprintable

TRUNCATION_NOTE = 'too long: only the start of the expression was read'

_MAX_UNMATCHED_WORDS = 3


def truncate_text(text: str, max_length: int = 200) -> str:
    """Return at most `max_length` characters of `text`, plus an ellipsis if it is longer."""
    return text if len(text) <= max_length else f'{text[:max_length]}…'


def format_box(box: Sequence[float]) -> str:
    """Format an xyxy `box` in whole pixels, such as '[10, 20, 40, 50]'."""
    return f'[{", ".join(f"{coordinate:.0f}" for coordinate in box)}]'


def format_absence(unmatched_words: Sequence[str]) -> str:
    """Return 'not present' with its reason: the first `unmatched_words`, or else the threshold."""
    words = ' or '.join(f'"{word}"' for word in unmatched_words[:_MAX_UNMATCHED_WORDS])
    return f'not present: nothing here is {words}' if words else 'not present: below the threshold'


def format_prediction(line: Mapping[str, Any], *, include_image: bool = False) -> str:
    """Format one prediction or error `line`, prefixed by its image path if `include_image`."""
    if 'error' in line:
        result = f'failed: {line["error"]}'
    else:
        result = _format_detections(zip(line['boxes'], line['scores'], strict=True))
        if not result:
            result = f'{format_absence(line.get("unmatched", ()))}  score {line["score"]:.2f}'
        if alternatives := [(item['box'], item['score']) for item in line.get('alternatives', ())]:
            result += f'  (next best: {_format_detections(alternatives)})'
    if line.get('truncated'):
        result += f'  ({TRUNCATION_NOTE})'
    prefix = f'{line["image"]}  ' if include_image else ''
    return escape_unprintable(f'{prefix}{json.dumps(line["text"], ensure_ascii=False)}: {result}')


def format_video_summary(lines: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return one string per expression, with the time intervals in which its target is present.

    `lines` are a video's prediction lines in frame order.
    """
    timelines: dict[str, _Timeline] = defaultdict(_Timeline)
    for line in lines:
        timelines[line['text']].add_frame(line)
    return [
        escape_unprintable(f'{json.dumps(text, ensure_ascii=False)}: {timeline}')
        for text, timeline in timelines.items()
    ]


def _format_detections(detections: Iterable[tuple[Sequence[float], float]]) -> str:
    return '; '.join(f'{format_box(box)}  score {score:.2f}' for box, score in detections)


@dataclass
class _Timeline:
    """Accumulates one expression's [start, end] intervals, without keeping the frames' lines."""

    intervals: list[list[float]] = field(default_factory=list)
    frame_count: int = 0
    present_count: int = 0
    was_present: bool = False
    is_truncated: bool = False
    error: str = ''

    def add_frame(self, line: Mapping[str, Any]) -> None:
        if 'error' in line:
            self.error = line['error']
            return
        if line['present']:
            if not self.was_present:
                self.intervals.append([line['time']] * 2)
            self.intervals[-1][1] = line['time']
        self.was_present, self.is_truncated = line['present'], 'truncated' in line
        self.frame_count += 1
        self.present_count += line['present']

    def __str__(self) -> str:
        if not self.frame_count:
            return f'failed: {self.error}'
        intervals = ', '.join(
            f'at {start:.2f} s' if start == end else f'from {start:.2f} to {end:.2f} s'
            for start, end in self.intervals
        )
        result = f'present {intervals}' if intervals else 'not present'
        note = f'  ({TRUNCATION_NOTE})' if self.is_truncated else ''
        return f'{result}  (in {self.present_count} of {self.frame_count} sampled frames){note}'

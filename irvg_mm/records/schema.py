"""The `Record` and `Prediction` types, and validation of their JSON representation.

The field parsers raise an InputError without a location; the caller adds the file and line.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeGuard

from irvg_mm.errors import InputError, InvertedBoxError
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.text import quote_value, validate_text

JsonObject = dict[str, Any]

MAX_COORDINATE = 1_000_000_000
RECORD_KEYS = frozenset({'image', 'text', 'boxes', 'width', 'height', 'kind'})
_PREDICTION_KEYS = frozenset(
    {'image', 'text', 'present', 'score', 'boxes', 'scores', 'candidate', 'unmatched', 'error'}
)
_NUMBER_TYPES = frozenset({int, float})


@dataclass(slots=True)
class Record:
    """One annotation: an image, a referring expression and its ground-truth boxes.

    Attributes:
        image: The image path, which `photo_path` resolves.
        text: The referring expression.
        boxes: The targets in xyxy pixels. Empty if the target is absent, None if unlabeled.
        width: The image width in pixels, if known.
        height: The image height in pixels, if known.
        kind: The kind of false alarm.
        extra: Unknown JSON keys, which are preserved.
        source: The file that the record was read from. Not serialized.
        line: The 1-based line number in `source`, or 0. Not serialized.
    """

    image: str
    text: str
    boxes: tuple[Box, ...] | None
    width: int | None = None
    height: int | None = None
    kind: str | None = None
    extra: JsonObject = field(default_factory=dict)
    source: str = field(default='', compare=False)
    line: int = field(default=0, compare=False)

    @property
    def location(self) -> str:
        """'source:line', for error messages."""
        return format_location(self.source, self.line)

    @classmethod
    def from_json(
        cls, value: object, source: str = '', line: int = 0, require_boxes: bool = True
    ) -> Self:
        """Validate the decoded JSON `value`. An InputError is located at `source` and `line`."""
        try:
            fields, extra = _partition_keys(value, RECORD_KEYS)
            return cls(
                image=_parse_image_path(fields),
                text=parse_string(fields, 'text'),
                boxes=_parse_ground_truth(fields, require_boxes),
                width=_parse_dimension(fields, 'width'),
                height=_parse_dimension(fields, 'height'),
                kind=None if fields.get('kind') in (None, '') else parse_string(fields, 'kind'),
                extra=extra,
                source=source,
                line=line,
            )
        except InputError as error:
            raise error.with_location(format_location(source, line)) from None

    def to_json(self) -> JsonObject:
        """Return the JSON object, without the fields that are None."""
        fields = {
            'image': self.image,
            'text': self.text,
            'boxes': None if self.boxes is None else [list(box) for box in self.boxes],
            'width': self.width,
            'height': self.height,
            'kind': self.kind,
        }
        return _merge_extra({k: v for k, v in fields.items() if v is not None}, self.extra)


@dataclass(slots=True)
class Prediction:
    """A model's output for one image and expression.

    Attributes:
        image: The image path, as in the record.
        text: The referring expression.
        present: Whether the target is predicted to be present.
        score: The probability that the target is present. Other tools may omit it.
        candidate: The top-1 box in xyxy pixels, even if not `present`. Other tools may omit it.
        extra: Unknown JSON keys, which are preserved.
        source: The file that the prediction was read from. Not serialized.
        line: The 1-based line number in `source`, or 0. Not serialized.
        other_detections: (box, score) of each further target, best first. Used only if `present`.
        mismatched_words: The words that do not match the image. Used only if not `present`.
    """

    image: str
    text: str
    present: bool
    score: float | None
    candidate: Box | None
    extra: JsonObject = field(default_factory=dict)
    source: str = field(default='', compare=False)
    line: int = field(default=0, compare=False)
    other_detections: tuple[tuple[Box, float], ...] = ()
    mismatched_words: tuple[str, ...] = ()

    @property
    def boxes(self) -> tuple[Box, ...]:
        """All predicted boxes, starting with `candidate`. Empty if the target is absent."""
        if not self.present or self.candidate is None:
            return ()
        if not self.other_detections:  # Fast path
            return (self.candidate,)
        return (self.candidate, *(box for box, _ in self.other_detections))

    @property
    def scores(self) -> tuple[float, ...]:
        """The score of each of `boxes`. Empty if there is no `score`."""
        if self.score is None or not self.boxes:
            return ()
        return (self.score, *(score for _, score in self.other_detections))

    @property
    def unmatched(self) -> tuple[str, ...]:
        """`mismatched_words` if the target is absent, and otherwise empty."""
        return () if self.present else self.mismatched_words

    @property
    def location(self) -> str:
        """'source:line', for error messages."""
        return format_location(self.source, self.line)

    @classmethod
    def from_json(cls, value: object, source: str = '', line: int = 0) -> Self:
        """Validate the decoded JSON `value`. An InputError is located at `source` and `line`."""
        try:
            fields, extra = _partition_keys(value, _PREDICTION_KEYS)
            if (message := fields.get('error')) is not None:
                raise InputError(f'this prediction failed with the error {quote_value(message)}')
            image, text = _parse_image_path(fields), parse_string(fields, 'text')
            present, boxes, candidate = _parse_detections(fields)
            score, scores = _parse_scores(fields, len(boxes))
            words = fields.get('unmatched') or []
            if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
                raise InputError(f'"unmatched" must be a list of words, got {quote_value(words)}')
        except InputError as error:
            raise error.with_location(format_location(source, line)) from None
        others: tuple[tuple[Box, float], ...] = ()
        if len(boxes) > 1:
            detections = list(zip(boxes, scores, strict=True))
            if 'scores' in fields and fields.get('candidate') is None:
                detections.sort(key=lambda detection: -detection[1])
            candidate, others = detections[0][0], tuple(detections[1:])
        return cls(
            image, text, present, score, candidate, extra, source, line, others, tuple(words)
        )

    def with_threshold(self, threshold: float) -> Self:
        """Return this prediction with `present` set to `score >= threshold`."""
        if self.score is None:
            raise InputError('there is no "score" to apply a threshold to', location=self.location)
        present = self.score >= threshold
        return self if present == self.present else replace(self, present=present)

    def to_json(self) -> JsonObject:
        """Return the JSON object, with NumPy scalars converted to Python types."""
        fields: JsonObject = {'image': self.image, 'text': self.text, 'present': bool(self.present)}
        if self.score is not None:
            fields['score'] = float(self.score)
        fields['boxes'] = [[float(number) for number in box] for box in self.boxes]
        if self.score is not None:
            fields['scores'] = [float(score) for score in self.scores]
        if self.candidate is not None:
            fields['candidate'] = [float(number) for number in self.candidate]
        if self.unmatched:
            fields['unmatched'] = list(self.unmatched)
        return _merge_extra(fields, self.extra)


def is_plural(record: Record) -> bool:
    """Return whether `record` refers to several targets, however many the image contains.

    Plural false alarms count too: trained on those alone, a model would learn that "both" means
    absent.
    """
    return len(record.boxes or ()) > 1 or record.extra.get('family') == 'plural'


def make_error_line(image: str, text: str, error: str | Exception) -> JsonObject:
    """Return the output line of a failed input. It has no `present` key to mistake for absent."""
    return {'image': image, 'text': text, 'error': str(error)}


def format_location(source: str, line: int) -> str:
    """Return 'source:line', or `source` alone if `line` is 0."""
    return f'{source or "<memory>"}:{line}' if line else source or '<memory>'


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, but not a bool."""
    return isinstance(value, (float, int)) and not isinstance(value, bool)


def get_required(fields: JsonObject, key: str) -> object:
    """Return `fields[key]`, or raise InputError if it is missing."""
    if key not in fields:
        raise InputError(f'"{key}" is missing')
    return fields[key]


def parse_string(fields: JsonObject, key: str) -> str:
    """Return `fields[key]`, which must be a valid, non-blank string."""
    value = fields.get(key)
    if type(value) is str and value.isprintable() and value.strip():  # Fast path
        return value
    return validate_text(get_required(fields, key), key)


def parse_boxes(value: object, *, allow_empty: bool = False) -> tuple[Box, ...]:
    """Validate `value` as a list of xyxy boxes. `allow_empty` accepts boxes with zero area."""
    if not isinstance(value, (list, tuple)):
        raise InputError(
            f'"boxes" must be a list of boxes, or [] for an absent target, got {quote_value(value)}'
        )
    if value and is_number(value[0]):
        raise InputError(f'"boxes" must be a list of boxes: write [{quote_value(value)}]')
    return tuple([_parse_box(box, 'box', allow_empty=allow_empty) for box in value])


def _parse_box(value: object, name: str, *, allow_empty: bool) -> Box:
    # Fast path for valid boxes, which takes a third of the time of the checks below.
    if type(value) is list and len(value) == 4 and _NUMBER_TYPES.issuperset(map(type, value)):
        x1, y1, x2, y2 = value
        is_ordered = 0 <= x1 < x2 <= MAX_COORDINATE and 0 <= y1 < y2 <= MAX_COORDINATE
        if is_ordered and (x2 - x1) * (y2 - y1):
            return float(x1), float(y1), float(x2), float(y2)
    if not isinstance(value, (list, tuple)) or len(value) != 4 or not all(map(is_number, value)):
        raise InputError(f'{name} must be four numbers [x1, y1, x2, y2], got {quote_value(value)}')
    if not all(abs(number) <= MAX_COORDINATE for number in value):  # NaN fails too.
        raise InputError(
            f'{name} {quote_value(value)} must contain finite numbers of at most {MAX_COORDINATE:,}'
        )
    x1, y1, x2, y2 = map(float, value)
    if x2 < x1 or y2 < y1:
        raise InvertedBoxError(
            f'{name} {quote_value(value)} is inverted: '
            'expected [x1, y1, x2, y2], not width and height'
        )
    if not allow_empty and (x2 - x1) * (y2 - y1) == 0:
        raise InputError(f'{name} {quote_value(value)} has no area')
    return x1, y1, x2, y2


def _partition_keys(value: object, known_keys: frozenset[str]) -> tuple[JsonObject, JsonObject]:
    """Split an object into its `known_keys`, matched case-insensitively, and all other keys."""
    if not isinstance(value, dict):
        raise InputError(f'expected a JSON object, got {quote_value(value)}')
    if value.keys() <= known_keys:
        return value, {}
    fields: JsonObject = {}
    extra: JsonObject = {}
    for key, item in value.items():
        name = key if key in known_keys else str(key).strip().lower()
        if name not in known_keys:
            extra[key] = item
        elif name in fields:
            raise InputError(f'"{name}" is given twice, in different spellings')
        else:
            fields[name] = item
    return fields, extra


def _merge_extra(fields: JsonObject, extra: JsonObject) -> JsonObject:
    return fields | {key: value for key, value in extra.items() if key not in fields}


def _parse_image_path(fields: JsonObject) -> str:
    return parse_string(fields, 'image').replace('\\', '/')


def _parse_ground_truth(fields: JsonObject, require_boxes: bool) -> tuple[Box, ...] | None:
    if fields.get('boxes') is None and not require_boxes:
        return None
    if 'boxes' not in fields:
        raise InputError('"boxes" is missing: use [[x1, y1, x2, y2]], or [] for an absent target')
    return parse_boxes(fields['boxes'])


def _parse_dimension(fields: JsonObject, key: str) -> int | None:
    value = fields.get(key)
    if value is None:
        return None
    if not (is_number(value) and 0 < value <= MAX_COORDINATE and value == int(value)):
        raise InputError(f'"{key}" must be a positive integer, got {quote_value(value)}')
    return int(value)


def _parse_detections(fields: JsonObject) -> tuple[bool, tuple[Box, ...], Box | None]:
    """Return (present, boxes, candidate). Either "boxes" or the other two keys are sufficient."""
    present, candidate = fields.get('present'), fields.get('candidate')
    if not (present is None or isinstance(present, bool)):
        raise InputError(f'"present" must be true or false, got {quote_value(present)}')
    if candidate is not None:
        # A predicted box may have been clipped to zero area. That is a miss, not a format error.
        candidate = _parse_box(candidate, '"candidate"', allow_empty=True)
    if 'boxes' not in fields and present is not None and candidate:
        return present, (candidate,) if present else (), candidate
    boxes = parse_boxes(get_required(fields, 'boxes'), allow_empty=True)
    if present is False and boxes:
        raise InputError('"present" is false, so "boxes" must be []')
    if not (present or boxes):
        return False, boxes, candidate
    if not boxes or (candidate and boxes[0] != candidate):
        raise InputError('"present" is true, so "boxes" must start with the "candidate"')
    return True, boxes, boxes[0]


def _parse_scores(fields: JsonObject, box_count: int) -> tuple[float | None, list[Any]]:
    """Return "score" and "scores". The latter defaults to "score", possibly None, for each box."""
    score = fields.get('score')
    if score is not None:
        if not _is_probability(score):
            raise InputError(f'"score" must be a number from 0 to 1, got {quote_value(score)}')
        score = float(score)
    if 'scores' not in fields:
        return score, [score] * box_count
    scores = fields['scores']
    if isinstance(scores, list) and len(scores) == box_count and all(map(_is_probability, scores)):
        return score, list(map(float, scores))
    raise InputError(
        f'"scores" must contain a number from 0 to 1 for each box, got {quote_value(scores)}'
    )


def _is_probability(value: object) -> bool:
    return is_number(value) and 0 <= value <= 1

"""Build the starter model's records. No image of calibration.jsonl is used for training.

There are three sources: described records (`--described`), human-written texts that are transferred
to similar annotated objects, and templated records that are generated from the boxes.
"""

import argparse
import io
import random
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from irvg_mm.converters.detection import coco
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.generation.transfer import (
    SourceExpression,
    TransferSampler,
    extract_candidates,
    parse_source_expression,
)
from irvg_mm.language.categories import COCO_CATEGORIES
from irvg_mm.language.lexicon import parse_phrase_groups
from irvg_mm.language.parser import find_subject_mention
from irvg_mm.records import Record, is_plural, read_records, write_records
from irvg_mm.records.coco import AnnotatedImage, read_coco
from irvg_mm.records.image_identity import normalize_image_path
from irvg_mm.records.io import iter_input_paths
from irvg_mm.utils.fileio import (
    atomic_write,
    make_checksummed_output,
    make_deterministic_output,
    validate_output_paths,
    write_checksum_file,
)
from irvg_mm.utils.text import quote_value

#: Source texts reserved for calibration false alarms. Common phrasings also occur in training.
_NUM_HELD_OUT_TEXTS = 800
#: With described records, one in this many images is held out for calibration.
_HOLDOUT_DIVISOR = 9
#: Records per described record. They cover position and order, but their labels are noisy.
_TRANSFERRED_RATIO, _TEMPLATED_RATIO = 0.35, 0.2
#: The fraction of the training records that finishing.jsonl, for the last stage, repeats.
_FINISHING_FRACTION = 0.25

_NUM_BLANK_IMAGES = 24
_BLANK_SIZE_RANGE, _BLANK_NOISE_STD_RANGE = (64, 640), (10, 90)
#: The means of the first pairs of blank images: black, white and gray.
_BLANK_GRAY_LEVELS = (0, 255, 128)
_TEXTS_PER_BLANK_IMAGE, _GENERIC_TEXTS_PER_BLANK_IMAGE = 48, 32
_PSEUDOWORD_PROBABILITY = 0.06  # per described positive
_REPLACE_SUBJECT_PROBABILITY, _RANDOM_LETTERS_PROBABILITY = 0.5, 0.2
_LETTER_COUNT_RANGE, _SYLLABLE_COUNT_RANGE = (5, 9), (1, 3)
_MIN_PSEUDOWORD_LENGTH = 6  # shorter ones are too often real words
_GENERIC_POSITIONS, _GENERIC_NOUNS = parse_phrase_groups("""
    left right middle center top bottom front back background;
    one one thing object item something area spot part shape
      background wall floor carpet ground sky surface pattern picture
""")
_SYLLABLE_ONSETS, _WORD_ENDINGS = parse_phrase_groups("""
    b bl d dr f fl g gl gr j k kr m n p pl qu r s sk sn t tr v w z zh;
    b ck f g le lp mp nk nt p rb rf rk rp sh t x z zzle et ix
""")


def main(argv: Sequence[str] | None = None) -> None:
    """Run `python -m irvg_mm.starter` with the arguments `argv`."""
    parser = argparse.ArgumentParser(prog='python -m irvg_mm.starter', description=__doc__)
    parser.add_argument('instances', type=Path, help='COCO instances file, next to its images')
    parser.add_argument('texts', type=Path, help='human-written records; images are not needed')
    parser.add_argument('real', type=Path, help='human-written records with images, to calibrate')
    parser.add_argument(
        '--described',
        type=Path,
        nargs='+',
        default=[],
        metavar='RECORDS',
        help='expressions and hard negatives for those images; omit for the data of starter-coco',
    )
    parser.add_argument('--output-dir', type=Path, default=Path('data/starter'))
    parser.add_argument('--rounds', type=int, default=2, help='transfers of each text (default: 2)')
    parser.add_argument('--overwrite', action='store_true', help='replace files from other sources')
    try:
        _write_splits(parser.parse_args(argv))
    except IrvgError as error:
        parser.exit(error.exit_status, f'{parser.prog}: error: {error}\n')


def _write_splits(args: argparse.Namespace) -> None:
    split_names = ['train', 'calibration'] + ['finishing'] * bool(args.described)
    output_paths = [args.output_dir / f'{name}.jsonl' for name in split_names]
    blank_images = dict(_generate_blank_images(args.output_dir))
    outputs = [make_checksummed_output(path, 'starter') for path in output_paths]
    for path, png in blank_images.items():
        outputs.append(make_deterministic_output(path, partial(bytes, png)))
    annotations = _read_annotations(args.instances)
    input_paths = [args.instances, args.texts, *args.described, *annotations]
    validate_output_paths(outputs, chain(input_paths, iter_input_paths(args.real)), args.overwrite)
    splits = _build_splits(args, annotations, list(blank_images))
    for path, png in blank_images.items():
        with atomic_write(path, 'wb') as file:
            file.write(png)
    for path, records in zip(output_paths, splits, strict=True):
        count = write_records(path, records)
        write_checksum_file(path, 'starter')
        absent_count = sum(not record.boxes for record in records)
        print(f'{path}: {count:,} records, {absent_count:,} of them absent')


def _build_splits(
    args: argparse.Namespace, annotations: dict[str, AnnotatedImage], blank_paths: Sequence[Path]
) -> list[list[Record]]:
    """Return the training and calibration records, and with `--described` the finishing ones."""
    rng = random.Random(0)
    real_records = _resolve_images(read_records(args.real), args.real)
    held_out = {record.image for record in real_records}
    if held_out.isdisjoint(annotations):
        raise InputError(f'{args.real}: none of its images is annotated in {args.instances}')
    described = _resolve_images(chain(*map(read_records, args.described)), args.instances)
    if described:
        other_images = sorted(annotations.keys() - held_out)
        held_out |= set(
            random.Random(1).sample(other_images, len(other_images) // _HOLDOUT_DIVISOR)
        )
    held_out_sources, sources = _split_source_expressions(args.texts, rng)
    train_categories, held_out_categories, candidates = {}, {}, []
    for image, annotation in annotations.items():
        categories = frozenset(instance.category for instance in annotation.instances)
        if image in held_out:
            held_out_categories[image] = categories
        else:
            train_categories[image] = categories
            candidates += extract_candidates(annotation, Path(image))
    if not candidates:
        raise InputError(f'{args.instances}: no large object outside the images of {args.real}')

    sampler = TransferSampler(candidates, train_categories, rng)
    train = [
        record for source in sources * args.rounds for record in sampler.sample_records(source)
    ]
    templated = _generate_templated_records(args.instances)
    templated = [record for record in templated if record.image not in held_out]
    singulars = [record for record in templated if not is_plural(record)]
    if described:
        train_described = [record for record in described if record.image not in held_out]
        for records, ratio in ((train, _TRANSFERRED_RATIO), (singulars, _TEMPLATED_RATIO)):
            records[:] = rng.sample(records, min(round(ratio * len(train_described)), len(records)))
        train += [*train_described, *singulars, *filter(is_plural, templated)]
        train += _generate_pseudoword_records(train_described, rng)
    else:
        train += singulars
    for path in blank_paths:
        for source in rng.sample(sources, _TEXTS_PER_BLANK_IMAGE):
            train.append(Record(str(path), source.description.text, (), kind='empty'))

    sampler = TransferSampler(candidates, held_out_categories, rng)
    swaps: list[Record] = []
    for description, _ in held_out_sources:
        if description.subject:
            swaps += sampler.sample_swap(description.text, description.categories)
    calibration = real_records + (
        [record for record in described if record.image in held_out] or swaps
    )
    if not described:
        return [train, calibration]
    finishing = rng.sample(train, round(_FINISHING_FRACTION * len(train)))
    finishing += (record for record in train if record.extra.get('group') == 'open')
    finishing += (record for path in blank_paths for record in _generate_generic_records(path, rng))
    return [train, calibration, finishing]


def _read_annotations(instances_path: Path) -> dict[str, AnnotatedImage]:
    images = read_coco(instances_path).images
    categories = {instance.category for image in images for instance in image.instances}
    if unknown := categories.difference(COCO_CATEGORIES):
        raise InputError(
            f"{instances_path}: {quote_value(min(unknown))} is not one of COCO's 80 categories; "
            'for custom categories, use `irvg convert coco`'
        )
    records = _resolve_images((Record(image.file_name, '', ()) for image in images), instances_path)
    return {record.image: image for record, image in zip(records, images, strict=True)}


def _resolve_images(records: Iterable[Record], source: Path) -> list[Record]:
    """Resolve the image paths of `records` as if they had been read from the file `source`."""
    return [
        replace(record, image=normalize_image_path(replace(record, source=str(source))))
        for record in records
    ]


def _split_source_expressions(
    path: Path, rng: random.Random
) -> tuple[list[SourceExpression], list[SourceExpression]]:
    """Return the held-out and the training expressions of the records file `path`."""
    sources = [parse_source_expression(record) for record in read_records(path)]
    if len(sources) < (min_count := _NUM_HELD_OUT_TEXTS + _TEXTS_PER_BLANK_IMAGE):
        raise InputError(f'{path}: found {len(sources)} records, expected at least {min_count}')
    rng.shuffle(sources)
    return sources[:_NUM_HELD_OUT_TEXTS], sources[_NUM_HELD_OUT_TEXTS:]


def _generate_templated_records(instances_path: Path) -> list[Record]:
    output = instances_path.with_name('unwritten.jsonl')
    rows = coco.convert(instances_path, output, boxless_is_empty=True).rows
    return _resolve_images((row for row in rows if isinstance(row, Record)), output)


def _generate_blank_images(directory: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the paths and PNG data of flat and noisy images, to train against false positives."""
    rng = np.random.default_rng(0)
    for index in range(_NUM_BLANK_IMAGES):
        pair_index, is_noisy = divmod(index, 2)
        channel_count = 3 if index % 4 else 1  # every fourth image is grayscale
        shape = (*rng.integers(*_BLANK_SIZE_RANGE, 2), channel_count)
        is_fixed = pair_index < len(_BLANK_GRAY_LEVELS)
        mean = _BLANK_GRAY_LEVELS[pair_index] if is_fixed else rng.uniform(0, 255, channel_count)
        noise = rng.normal(0, is_noisy * rng.uniform(*_BLANK_NOISE_STD_RANGE), shape)
        pixels = np.broadcast_to((mean + noise).clip(0, 255), (*shape[:2], 3))
        buffer = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(buffer, format='PNG')
        yield directory.absolute() / f'empty/{index}.png', buffer.getvalue()


def _generate_generic_records(blank_path: Path, rng: random.Random) -> Iterator[Record]:
    """Yield false alarms without a specific noun, which only the blank image makes false."""
    for _ in range(_GENERIC_TEXTS_PER_BLANK_IMAGE):
        position, noun = rng.choice(_GENERIC_POSITIONS), rng.choice(_GENERIC_NOUNS)
        phrases = f'{position} {noun}', f'{noun} on the {position}', f'{noun} in {position}'
        text = rng.choice(['', 'the ']) + rng.choice([*phrases, position, noun])
        yield Record(str(blank_path), text, (), kind='empty')


def _generate_pseudoword_records(records: Sequence[Record], rng: random.Random) -> Iterator[Record]:
    """Yield false alarms with a pseudoword, alone or in place of the subject of a positive."""
    for record in records:
        if not record.boxes or rng.random() > _PSEUDOWORD_PROBABILITY:
            continue
        word = _sample_pseudoword(rng)
        subject = find_subject_mention(record.text)
        if subject and rng.random() < _REPLACE_SUBJECT_PROBABILITY:
            text = record.text[: subject.start] + word + record.text[subject.end :]
        else:
            modifiers = f'the {_sample_pseudoword(rng)} ', f'{_sample_pseudoword(rng)} '
            text = rng.choice(['', 'a ', 'the ', *modifiers]) + word
        yield Record(record.image, text, (), kind='made-up')


def _sample_pseudoword(rng: random.Random) -> str:
    if rng.random() < _RANDOM_LETTERS_PROBABILITY:
        return ''.join(rng.choices(string.ascii_lowercase, k=rng.randint(*_LETTER_COUNT_RANGE)))
    syllable_count = rng.randint(*_SYLLABLE_COUNT_RANGE)
    syllables = (rng.choice(_SYLLABLE_ONSETS) + rng.choice('aeiou') for _ in range(syllable_count))
    word = ''.join(syllables) + rng.choice(_WORD_ENDINGS)
    return word if len(word) >= _MIN_PSEUDOWORD_LENGTH else _sample_pseudoword(rng)

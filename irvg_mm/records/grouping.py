"""The grouping of images that `irvg split`, `irvg check` and `irvg finetune` share.

Images of one group must not be in different splits. They need not have the same labels; for that,
see `image_identity`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from irvg_mm.errors import InputError
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.io import photo_path
from irvg_mm.records.near_duplicates import Fingerprint, compute_fingerprints, find_near_duplicates
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.schema import Record
from irvg_mm.utils.text import is_blank, quote_value

_ROBOFLOW_INFIX = '.rf.'


def group_by_image(
    table: RecordTable,
    group_key: str | None = None,
    image_root: str | Path | None = None,
    fingerprints: Sequence[Fingerprint | InputError] | None = None,
) -> list[list[int]]:
    """Return the record indices of each group of images, in order of first appearance.

    A group joins identical files, resized, re-encoded or grayscale copies, an image and Roboflow's
    augmented variants of it, and records with the same `video`.

    Args:
        table: The records.
        group_key: A key that every record must have. Equal values also join their images.
        image_root: The root of relative image paths. Defaults to each record's directory.
        fingerprints: The result of `fingerprint_images`, if it is known. If it is empty, no image
            is decoded, and resized or re-encoded copies are not found.
    """
    components = DisjointSet(range(table.num_images))
    resolve_key = ImageKeyResolver()
    first_image_ids: dict[tuple[str, str], int] = {}
    file_names = (record.image.rpartition('/')[2] for record in table)
    roboflow_stems = {_get_roboflow_stem(name) for name in file_names if _ROBOFLOW_INFIX in name}
    for record, image_id in zip(table, table.image_ids, strict=True):
        links = [('file', resolve_key(record, image_root)), *_iter_links(record, group_key)]
        if roboflow_stems and (stem := _get_roboflow_stem(record.image)) in roboflow_stems:
            links.append(('roboflow', stem))
        for link in links:
            if (first_id := first_image_ids.setdefault(link, image_id)) != image_id:
                components.merge(first_id, image_id)
    if fingerprints is None:
        fingerprints = fingerprint_images(table, image_root)
    for first_id, second_id in find_near_duplicates(fingerprints):
        components.merge(first_id, second_id)
    groups: dict[int, list[int]] = {}
    for index, image_id in enumerate(table.image_ids):
        groups.setdefault(components[image_id], []).append(index)
    return list(groups.values())


def fingerprint_images(
    table: RecordTable, image_root: str | Path | None
) -> list[Fingerprint | InputError]:
    """Decode each image of `table` once, and return its fingerprint or error, by image ID."""
    return list(
        compute_fingerprints(photo_path(r, image_root) for r in table.iter_first_record_per_image())
    )


def _get_roboflow_stem(image: str) -> str:
    """Return `a_jpg` for `a.jpg`, for its variants `a_jpg.rf.HASH.jpg`, and for their variants."""
    return image.rpartition('/')[2].partition(_ROBOFLOW_INFIX)[0].replace('.', '_')


def _iter_links(record: Record, group_key: str | None) -> Iterator[tuple[str, str]]:
    """Yield the (type, value) pairs that `record` has in common with the rest of its group."""
    if video := _get_text_value(record.extra, 'video'):
        yield 'video', video
    if group_key is not None:
        fields = record.to_json()
        if not (value := _get_text_value(fields, group_key)):
            raise InputError(
                f'the group key "{group_key}" is missing or empty; '
                f'the record has {quote_value(list(fields))}',
                location=record.location,
            )
        yield 'group_key', value


def _get_text_value(fields: dict[str, object], key: str) -> str:
    """Return the value of `key`, matched case-insensitively, or '' if it is missing or blank."""
    key = key.strip().lower()
    value = next((item for name, item in fields.items() if name.strip().lower() == key), None)
    return '' if value is None or is_blank(str(value)) else str(value).strip()

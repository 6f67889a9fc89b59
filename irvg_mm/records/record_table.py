"""Compact storage of records, indexed by image."""

import marshal
import posixpath
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from irvg_mm.records.image_identity import get_relative_directory, normalize_image_path
from irvg_mm.records.io import photo_path
from irvg_mm.records.schema import Record
from irvg_mm.utils.fileio import is_regular_file


class RecordTable:
    """A read-only sequence of records, serialized into flat buffers.

    Forked DataLoader workers share the buffers, whereas reference counting would make each worker
    copy a list of Python objects.

    Args:
        records: The records to store.
        image_root: The directory that relative image paths are resolved against.
        key: Maps (record, image_root) to a string that is equal for records of the same image.
            It is called once for each distinct (source, image).

    Attributes:
        image_ids: The image ID of each record. IDs count from 0 in order of first appearance.
    """

    def __init__(
        self,
        records: Iterable[Record],
        image_root: str | Path | None = None,
        key: Callable[[Record, str | Path | None], str] = normalize_image_path,
    ) -> None:
        self._buffer = bytearray()
        self._offsets = array('q', [0])
        self.image_ids = array('q')
        id_by_name: dict[tuple[str, str], int] = {}
        id_by_key: dict[str, int] = {}
        indices_by_id: dict[int, list[int]] = {}
        for index, record in enumerate(records):
            self._buffer += marshal.dumps([getattr(record, name) for name in Record.__slots__])
            self._offsets.append(len(self._buffer))
            name = (record.source, record.image)
            if name not in id_by_name:
                id_by_name[name] = id_by_key.setdefault(key(record, image_root), len(id_by_key))
            self.image_ids.append(id_by_name[name])
            indices_by_id.setdefault(id_by_name[name], []).append(index)
        # CSR layout: the record indices grouped by image, and the offset of each group.
        self._grouped_indices = array('q')
        self._group_offsets = array('q', [0])
        for indices in indices_by_id.values():
            self._grouped_indices.extend(indices)
            self._group_offsets.append(len(self._grouped_indices))

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, index: int) -> Record:
        return Record(*marshal.loads(self._buffer[self._offsets[index] : self._offsets[index + 1]]))

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    @property
    def num_images(self) -> int:
        """The number of distinct images."""
        return len(self._group_offsets) - 1

    def get_record_indices(self, image_id: int) -> list[int]:
        """Return the indices of the records of `image_id`, in ascending order."""
        start, stop = self._group_offsets[image_id], self._group_offsets[image_id + 1]
        return self._grouped_indices[start:stop].tolist()

    def iter_first_record_per_image(self) -> Iterator[Record]:
        """Yield the first record of each image, in order of image ID."""
        return (self[self._grouped_indices[start]] for start in self._group_offsets[:-1])


def make_path_rebaser(table: RecordTable, output_path: str | Path) -> Callable[[Record], Record]:
    """Return a function that makes the image paths of `table` relative to `output_path`.

    All records must come from one file. If none of their relative paths exists, the paths are meant
    for an image root, and the function leaves them unchanged.
    """
    relative_records = filter(_has_relative_path, table.iter_first_record_per_image())
    resolvable = next((r for r in relative_records if is_regular_file(photo_path(r))), None)
    if resolvable is None:
        return lambda record: record
    prefix = get_relative_directory(Path(resolvable.source).parent, output_path)

    def rebase_path(record: Record) -> Record:
        if prefix == '.' or not _has_relative_path(record):
            return record
        return replace(record, image=posixpath.normpath(Path(prefix, record.image).as_posix()))

    return rebase_path


def _has_relative_path(record: Record) -> bool:
    # A Windows path such as "C:/images/1.jpg" counts as absolute on every platform.
    return not record.image.startswith('/') and record.image[1:3] != ':/'

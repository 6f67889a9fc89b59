"""RefCOCO parquet files from Hugging Face, with one row per object.

The lmms-lab datasets embed each image. The jxu124 datasets give the path of a COCO image.
"""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from irvg_mm.converters.base import Conversion, Row, SkippedItem, make_row, parse_xywh_box
from irvg_mm.converters.image_lookup import ImageExtractor
from irvg_mm.converters.readers import Entry, parse_entries
from irvg_mm.converters.refcoco import parse_coco_name
from irvg_mm.converters.splits import select_benchmark_split
from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.records.schema import parse_string
from irvg_mm.utils.text import quote_value

_LMMS_LAB_SCHEMA = 'a row with image, answer (the expressions) and bbox [x, y, width, height]'
_JXU124_SCHEMA = 'a row with image_path, sentences, split and bbox [x1, y1, x2, y2]'
_BATCH_SIZE = 64  # Small, because each row may embed an image.


def convert(
    source: Path, output: Path, split: str | None = None, coco_names: bool = False
) -> Conversion:
    """Convert one `split` of a parquet file or a directory of shards.

    Embedded images are extracted beside `output`, unless `coco_names` selects COCO's file names.
    """
    if find_spec('pyarrow') is None:
        raise InputError('reading parquet needs pyarrow: pip install ".[parquet]"')
    shards = sorted(source.rglob('[!.]*.parquet')) if source.is_dir() else [source]
    if shards and 'image_path' in next(_read_shard(shards[0], (), ['image_path']), {}):
        return _convert_jxu124(shards, source, output, split)
    # Shards have names like val-00000-of-00004.parquet.
    shard_splits = {shard: shard.stem.partition('-')[0] for shard in shards}
    _, selected_splits = select_benchmark_split(shard_splits.values(), split, source, output)
    extractor = ImageExtractor(output)

    def parse_row(entry: Entry) -> list[Row]:
        image = entry['image'] if isinstance(entry['image'], dict) else {'path': entry['image']}
        if data := None if coco_names else image.get('bytes'):
            name = extractor.compute_name(data)
        else:
            name = _parse_image_name(entry.get('file_name') or image.get('path'), coco_names)
        texts = entry['answer'] if isinstance(entry['answer'], list) else [entry['answer']]
        if name is None:
            return [SkippedItem('no readable image', image.get('path'), text) for text in texts]
        rows = [make_row(name, text, [parse_xywh_box(entry['bbox'])]) for text in texts or [None]]
        if data and any(isinstance(row, Record) for row in rows):
            extractor.save_image(name, data)
        return rows

    def iter_rows() -> Iterator[Row]:
        for shard in shards:
            if shard_splits[shard] in selected_splits:
                entries = _read_shard(shard, ('image', 'answer', 'bbox'), ['file_name'])
                yield from parse_entries(entries, parse_row, shard, _LMMS_LAB_SCHEMA)

    return Conversion(iter_rows(), inputs=shards, rollback=extractor.remove_saved_images)


def _convert_jxu124(
    shards: list[Path], source: Path, output: Path, split: str | None
) -> Conversion:
    def parse_shards[T](columns: Sequence[str], parse: Callable[[Entry], list[T]]) -> Iterator[T]:
        for shard in shards:
            yield from parse_entries(_read_shard(shard, columns), parse, shard, _JXU124_SCHEMA)

    # The shards of testA are named 'test', so the split is read from each row.
    row_splits = parse_shards(['split'], lambda entry: [parse_string(entry, 'split')])
    split = 'val' if split == 'validation' else split
    _, selected_splits = select_benchmark_split(row_splits, split, source, output)

    def parse_row(entry: Entry) -> list[Row]:
        image = parse_coco_name(Path(entry['image_path']).name) or entry['image_path']
        sentences = entry['sentences'] if entry['split'] in selected_splits else []
        return [make_row(image, sentence['sent'], [entry['bbox']]) for sentence in sentences]

    rows = parse_shards(('image_path', 'sentences', 'bbox', 'split'), parse_row)
    return Conversion(rows, inputs=shards)


def _parse_image_name(path: str | None, require_coco_name: bool) -> str | None:
    coco_name = parse_coco_name(Path(path).name) if path else None
    if require_coco_name and coco_name is None:
        raise InputError(f'{quote_value(path)} is not a COCO image name; remove --coco-names')
    return coco_name or path


def _read_shard(
    shard: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()
) -> Iterator[Entry]:
    import pyarrow
    import pyarrow.parquet

    # pyarrow gets a stream, because it would fetch a path that looks like a URI.
    with shard.open('rb') as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream)
            names = file.schema_arrow.names
            if missing := [name for name in required_columns if name not in names]:
                raise InputError(
                    f'{shard}: no column "{missing[0]}"; expected {_LMMS_LAB_SCHEMA}, '
                    f'or {_JXU124_SCHEMA}'
                )
            columns = [name for name in (*required_columns, *optional_columns) if name in names]
            for batch in file.iter_batches(_BATCH_SIZE, columns=columns):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f'{shard}: not a parquet file, or a corrupt one: {error}') from None

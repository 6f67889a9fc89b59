from pathlib import Path

import pytest

from irvg_mm.converters.base import Conversion, make_row, write_conversion
from irvg_mm.errors import InputError
from irvg_mm.records import Record


def test_write_conversion_rejects_many_inverted_boxes(tmp_path):
    rows = [make_row('a.jpg', 'it', [[10 * n, 10, 50, 50]]) for n in range(12)]
    with pytest.raises(InputError, match='6 boxes are inverted'):
        write_conversion(Conversion(rows), Path('source'), tmp_path / 'out.jsonl')
    assert not list(tmp_path.iterdir())


def test_write_conversion_rejects_csv_output(tmp_path):
    path = tmp_path / 'review.CSV'
    path.write_text('manual edits')
    with pytest.raises(InputError, match='not a spreadsheet'):
        write_conversion(Conversion([Record('a.jpg', 'it', ())]), Path('source'), path)
    assert path.read_text() == 'manual edits'

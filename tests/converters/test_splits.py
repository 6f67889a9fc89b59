from pathlib import Path

import pytest

from irvg_mm.converters.splits import select_benchmark_split
from irvg_mm.errors import InputError


def test_select_benchmark_split_rejects_output_named_after_other_split():
    assert select_benchmark_split(['val'], None, Path('refs.p'), Path('custom.jsonl'))[0] == 'val'
    with pytest.raises(InputError, match='contains the split val'):
        select_benchmark_split(['val'], None, Path('refs.p'), Path('train.jsonl'))

import os
import pickle
import zipfile

import numpy as np
import pytest

from irvg_mm.converters.safe_pickle import read_pickle
from irvg_mm.errors import InputError


@pytest.mark.parametrize('protocol', [0, 2, 4])
def test_read_pickle_returns_arrays_as_lists(tmp_path, protocol):
    data = [np.array([1.5, 200], 'f4'), np.array([3, -4], '>i8'), np.float64(0.1), 'é']
    (tmp_path / 'a.p').write_bytes(pickle.dumps(data, protocol))
    assert read_pickle(tmp_path / 'a.p') == [[1.5, 200], [3, -4], 0.1, 'é']


def test_read_pickle_reads_legacy_and_zip_torch_files(tmp_path):
    parts = [119547037146038801333356, 1001, {}, ['rows'], []]
    (tmp_path / 'old.pth').write_bytes(b''.join(pickle.dumps(part, 2) for part in parts))
    with zipfile.ZipFile(tmp_path / 'new.pth', 'w') as archive:
        archive.writestr('new/data.pkl', pickle.dumps(['rows'], 2))
    assert read_pickle(tmp_path / 'old.pth') == read_pickle(tmp_path / 'new.pth') == ['rows']


def test_read_pickle_rejects_code_without_running_it(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    (tmp_path / 'a.p').write_bytes(pickle.dumps([DirectoryCreator()]))
    with pytest.raises(InputError, match=r'rejected.*mkdir'):
        read_pickle(tmp_path / 'a.p')
    assert not (tmp_path / 'ran').exists()


@pytest.mark.parametrize(
    'data', [b'', b'<html>', b'PK', pickle.dumps([1, 2])[:-2], pickle.dumps(np.array([None]))]
)
def test_read_pickle_rejects_invalid_files(tmp_path, data):
    (tmp_path / 'a.p').write_bytes(data)
    with pytest.raises(InputError, match=r'a\.p: (not a pickle|rejected)'):
        read_pickle(tmp_path / 'a.p')

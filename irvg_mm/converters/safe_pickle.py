"""A restricted unpickler for benchmark annotation files, which cannot execute their code."""

import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, override

from irvg_mm.errors import InputError
from irvg_mm.utils.text import quote_value

_ZIP_MAGIC = b'PK'
_TORCH_LEGACY_MAGIC = 119547037146038801333356
_STRUCT_FORMAT_BY_DTYPE = {'f4': 'f', 'f8': 'd', 'i2': 'h', 'i4': 'i', 'i8': 'q'}


def read_pickle(path: Path) -> object:
    """Load the built-in values in a pickle or `torch.save` file. NumPy arrays become flat lists."""
    with path.open('rb') as stream:
        try:
            if stream.peek(len(_ZIP_MAGIC)).startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(stream) as archive:
                    (name,) = (name for name in archive.namelist() if name.endswith('/data.pkl'))
                    return _load_object(archive.open(name))
            data = _load_object(stream)
            if data == _TORCH_LEGACY_MAGIC:
                _protocol_version, _system_info, data = (_load_object(stream) for _ in range(3))
            return data
        except InputError as error:
            raise error.with_location(str(path)) from None
        except Exception:  # Unpickling a corrupt file can raise almost any exception type.
            raise InputError(f'{path}: not a pickle, or a truncated or corrupt one') from None


def _load_object(stream: IO[bytes]) -> object:
    return _RestrictedUnpickler(stream, encoding='latin1').load()  # Most files are from Python 2.


class _DtypeStub:
    def __init__(self, code: str, *_: object) -> None:
        if code not in _STRUCT_FORMAT_BY_DTYPE:
            raise InputError(f'rejected: unsupported array dtype {quote_value(code)}')
        self._format, self._byte_order = _STRUCT_FORMAT_BY_DTYPE[code], '<'

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self._byte_order = '>' if state[1] == '>' else '<'

    def unpack_values(self, data: bytes | str) -> list[float]:
        buffer = data.encode('latin1') if isinstance(data, str) else data
        return [value for (value,) in struct.iter_unpack(self._byte_order + self._format, buffer)]


class _ArrayStub(list[float]):
    __slots__ = ()

    def __setstate__(self, state: tuple[int, object, _DtypeStub, bool, bytes | str]) -> None:
        _version, _shape, dtype, _is_fortran, data = state
        self[:] = dtype.unpack_values(data)


# NumPy itself is never called, because it does not validate the pickled state.
_STUB_BY_GLOBAL: dict[str, Callable[..., object]] = {
    'numpy.core.multiarray._reconstruct': lambda *_: _ArrayStub(),
    'numpy.core.multiarray.scalar': lambda dtype, data: dtype.unpack_values(data)[0],
    'numpy.ndarray': lambda *_: None,
    'numpy.dtype': _DtypeStub,
    '_codecs.encode': lambda text, _: text.encode('latin1'),
}


class _RestrictedUnpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        global_name = f'{module}.{name}'
        stub = _STUB_BY_GLOBAL.get(global_name.replace('numpy._core.', 'numpy.core.'))
        if stub is None:
            raise InputError(
                f'rejected: the pickle imports {quote_value(global_name)}, which could run code; '
                'an annotation file may contain only lists, strings and numbers'
            )
        # Return a new wrapper, because a pickle can set attributes on the returned object.
        return lambda *args: stub(*args)

"""Detects truncation in the containers whose FFmpeg demuxers stop without reporting it."""

import re
import struct
from pathlib import Path
from uuid import UUID

_CHUNK_BYTES = 1 << 17  # twice the largest packet of an MPEG program stream

_TS_SYNC_BYTE = b'\x47'
# The distance from the last sync byte to the end of the file, and between sync bytes: for plain
# packets, packets after a timestamp (M2TS), and packets followed by error correction.
_TS_PACKET_LAYOUTS = ((188, 188), (188, 192), (204, 204))

_PS_END_CODE = b'\0\0\1\xb9'
_PS_PACKET_HEADER = re.compile(rb'(?=\0\0\x01[\xbb-\xff](..))', re.DOTALL)  # captures the length
_PS_PACKET_HEADER_BYTES = 6

_ASF_FILE_PROPERTIES_GUID = UUID('8cabdca1-a947-11cf-8ee4-00c00c205365').bytes_le
_ASF_FILE_PROPERTIES = struct.Struct('<24xQ40xI')  # the file size and the flags, after the GUID
_ASF_BROADCAST_FLAG = 1  # The file size is unknown.


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether the file ends inside a packet, or before the size that its header states.

    `format_name` is the name of FFmpeg's demuxer. Other formats than these three give False.
    """
    file_size = path.stat().st_size
    with path.open('rb') as file:
        if format_name == 'asf':
            return file_size < _parse_asf_file_size(file.read(_CHUNK_BYTES))
        file.seek(max(file_size - _CHUNK_BYTES, 0))
        tail = file.read()
    if format_name == 'mpegts':
        return not _ends_with_ts_packet(tail)
    return format_name == 'mpeg' and not _ends_with_ps_packet(tail)


def _parse_asf_file_size(header: bytes) -> int:
    properties = header.partition(_ASF_FILE_PROPERTIES_GUID)[2]
    if len(properties) < _ASF_FILE_PROPERTIES.size:
        return 0
    file_size, flags = _ASF_FILE_PROPERTIES.unpack_from(properties)
    return 0 if flags & _ASF_BROADCAST_FLAG else file_size


def _ends_with_ts_packet(tail: bytes) -> bool:
    return any(
        tail[-offset::-stride].startswith(2 * _TS_SYNC_BYTE)
        for offset, stride in _TS_PACKET_LAYOUTS
    )


def _ends_with_ps_packet(tail: bytes) -> bool:
    unpadded = tail.rstrip(b'\0\xff')  # Disc formats pad their sectors.
    packet_ends = (
        match.start() + _PS_PACKET_HEADER_BYTES + int.from_bytes(match[1])
        for match in _PS_PACKET_HEADER.finditer(tail)
    )
    return unpadded.endswith(_PS_END_CODE) or any(
        len(unpadded) <= end <= len(tail) for end in packet_ends
    )

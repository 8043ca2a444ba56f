"""Detection of truncation in the containers whose demuxers in FFmpeg end without an error: Matroska and MPEG-TS."""

from pathlib import Path

_HEADER_BYTES = 256
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_TRANSPORT_PACKET_SIZES = (188, 192, 204)  # plain, with a time code, and with error correction


def _parse_matroska_size(header: bytes) -> int:
    """Return the file size that the Matroska or WebM `header` declares, or 0 for a recording that declares none."""
    start = header.find(_MATROSKA_SEGMENT_ID) + len(_MATROSKA_SEGMENT_ID)
    if not len(_MATROSKA_SEGMENT_ID) <= start < len(header):
        return 0
    byte_count = 9 - header[start].bit_length()  # The position of an integer's first 1 bit gives its length.
    value_mask = 2 ** (7 * byte_count) - 1
    segment_size = int.from_bytes(header[start : start + byte_count]) & value_mask
    return 0 if segment_size == value_mask else start + byte_count + segment_size


def has_truncated_size(path: Path, format_name: str) -> bool:
    """Return whether the size of the file `path`, which FFmpeg reads as `format_name`, shows that it is truncated."""
    file_size = path.stat().st_size
    if format_name == "mpegts":
        return all(file_size % packet_size for packet_size in _TRANSPORT_PACKET_SIZES)
    if "matroska" in format_name:
        with path.open("rb") as file:
            return file_size < _parse_matroska_size(file.read(_HEADER_BYTES))
    return False

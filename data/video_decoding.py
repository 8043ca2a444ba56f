"""From the packets of an open video to its frames and their times, for a file and for a live source."""

import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from .video_headers import has_truncated_size

DEFAULT_FRAME_RATE = 25
DURATION_TOLERANCE_SECONDS = 0.5


class TimedFrame(NamedTuple):
    frame: av.VideoFrame
    frame_index: int
    time: float  # seconds since the first frame


def decode_live_frames(container: InputContainer, stream: av.VideoStream) -> Generator[TimedFrame]:
    """Yield the frames of `stream` with their arrival times. It recovers from a corrupt packet, which is skipped."""
    frame_indices = itertools.count()
    start_time = None
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):
            for frame in packet.decode():
                arrival_time = time.monotonic()
                start_time = start_time or arrival_time
                yield TimedFrame(frame, next(frame_indices), arrival_time - start_time)


class FileDecoder:
    """Decodes a video of finite length, and detects truncation and corruption."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, path: Path | None) -> None:
        """Prepare to decode `stream` of `container`. `path` is its file, or None if it is on a server."""
        self._container = container
        self._stream = stream
        self._path = path
        self._frame_interval = 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)

    def _is_truncated(self, packet_count: int, end_time: float) -> bool:
        """Return whether the file declares more than the `packet_count` video packets and `end_time` that it has."""
        container = self._container
        if self._path and has_truncated_size(self._path, container.format.name):
            return True
        if self._stream.frames:  # MP4 and AVI have an index of their packets.
            return packet_count < sum(entry.size > 0 for entry in self._stream.index_entries)
        if not container.duration or container.duration_estimation_method == "bitrate":
            return False
        mean_interval = end_time / max(1, packet_count - 1)  # Some formats do not store the last frame's duration.
        return end_time + mean_interval < container.duration / av.time_base - DURATION_TOLERANCE_SECONDS

    def _read_packets(self) -> Iterator[av.Packet[av.VideoStream]]:
        """Yield the video's packets from its first keyframe, then raise ValueError if the file is truncated."""
        end_time = 0.0  # of the longest stream, which determines the declared duration
        packet_count = 0
        has_keyframe = False  # A recording can start with frames whose references are missing.
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == self._stream.index:
                packet_count += 1
                has_keyframe = has_keyframe or packet.is_keyframe
                if has_keyframe:
                    yield packet  # type: ignore[misc]
        if self._is_truncated(packet_count, end_time):
            raise ValueError("it is truncated")

    def _decode_packets(self) -> Iterator[av.VideoFrame | None]:
        """Yield each frame, or None for one that is corrupt."""
        # MPEG-TS also flags the packet at which two intact files were concatenated.
        trusts_packet_flag = self._container.format.name != "mpegts"
        for packet in itertools.chain(self._read_packets(), [None]):  # None flushes the decoder.
            if packet is not None and packet.is_corrupt and trusts_packet_flag:
                yield None
                continue
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                yield None
            else:
                yield from (None if frame.is_corrupt or frame.decode_error_flags else frame for frame in frames)

    def decode_frames(self) -> Generator[TimedFrame]:
        """Yield the intact frames with their presentation times, then raise ValueError if any is missing."""
        time_base = float(self._stream.time_base)
        skipped_indices: list[int] = []
        needs_keyframe = False  # The frames after a corrupt one are predicted from it.
        previous_timestamp = None
        frame_time = -self._frame_interval
        for frame_index, frame in enumerate(self._decode_packets()):
            needs_keyframe = frame is None or (needs_keyframe and not frame.key_frame)
            if frame is None or needs_keyframe:
                skipped_indices.append(frame_index)
                continue
            timestamp = frame.best_effort_timestamp
            if timestamp is not None and previous_timestamp is not None and timestamp > previous_timestamp:
                frame_time += (timestamp - previous_timestamp) * time_base
            else:  # A raw stream has no timestamps, and those of concatenated files restart.
                frame_time += self._frame_interval
            previous_timestamp = timestamp
            yield TimedFrame(frame, frame_index, frame_time)
        if skipped_indices:
            raise ValueError(
                f"it is truncated or corrupt at frame {skipped_indices[0]:,}, so {len(skipped_indices):,} were skipped"
            )

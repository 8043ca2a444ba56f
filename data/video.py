"""Reading video files, streams and cameras as RGB frames, through PyAV."""

import ssl
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from ..options import InputError
from .urls import TIMEOUT_SECONDS
from .video_decoding import FileDecoder, TimedFrame, decode_live_frames
from .video_sources import VideoFrame, VideoSource
from .workers import prefetch_in_thread

PREFETCH_FRAME_COUNT = 4
# A playlist names further inputs. These lists keep a file from opening a URL, and a URL from opening a file.
FILE_PROTOCOLS = "file"
NETWORK_PROTOCOLS = "http,https,httpproxy,tls,tcp,udp,rtp,rtmp,rtmps,crypto"


def _open_container(source: VideoSource) -> InputContainer:
    """Open `source`, and raise `InputError` if it is not a video."""
    options = {"protocol_whitelist": FILE_PROTOCOLS}
    if source.camera_format:
        options = {"framerate": "30"} if source.camera_format == "avfoundation" else {}  # Its default is unsupported.
    elif not isinstance(source.location, Path):
        options = {"protocol_whitelist": NETWORK_PROTOCOLS, "tls_verify": "1", "rtsp_flags": "prefer_tcp"}
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
    timeout = None if isinstance(source.location, Path) else TIMEOUT_SECONDS
    start_time = time.monotonic()
    try:
        container = av.open(source.location, "r", source.camera_format, options, timeout=timeout)
    except av.FFmpegError as error:
        has_timed_out = timeout and time.monotonic() - start_time >= timeout  # RTSP reports this as invalid data.
        cause = _describe_timeout() if has_timed_out else _describe_error(error)
        raise InputError(f"{source}: it cannot be opened as a video: {cause}") from None
    stream = container.streams.best("video")
    if stream is None or stream.cctx is None or stream.disposition & Disposition.attached_pic:  # cover art
        container.close()
        raise InputError(f"{source}: it has no video stream that can be decoded")
    return container


def _describe_timeout() -> str:
    return f"no data arrived for {TIMEOUT_SECONDS} seconds"


def _describe_error(error: av.FFmpegError) -> str:
    """Return the cause of `error`. Its own message has the URL, with any credentials."""
    if isinstance(error, av.error.ExitError):
        return _describe_timeout()
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "its data is truncated, corrupt or in an unknown format"
    return str(error.strerror)


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Return a view of the `pixels` of `frame`, rotated by a multiple of 90 degrees and flipped as it specifies."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    # A stored pixel (x, y) is displayed at (x, y) @ matrix, plus an offset.
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = (-1 if factor < 0 else 1 for factor in matrix.diagonal())
    return pixels[::y_step, ::x_step]


class Video:
    """An open video. Call `close` after reading it."""

    def __init__(self, source: VideoSource) -> None:
        """Open `source`, or raise `InputError`."""
        self.source = source
        self._container = _open_container(source)
        stream = self._container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        self._path = source.location if isinstance(source.location, Path) else None
        # A file on a server has a duration or a size. The size of an HLS stream is only that of its playlist.
        has_size = self._container.size and self._container.format.name != "hls"
        self.is_live = bool(source.camera_format) or not (self._path or self._container.duration or has_size)
        self.declared_frame_count = stream.frames or None
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._has_reader_thread = False

    def close(self) -> None:
        if not self._has_reader_thread:  # That thread may be blocked in a read, so it closes the container itself.
            self._container.close()

    def _convert_to_rgb(self, timed_frame: TimedFrame) -> VideoFrame:
        frame = timed_frame.frame
        display_width = max(1, round(frame.width * self._pixel_aspect_ratio))
        try:
            pixels = frame.to_ndarray(format="rgb24", width=display_width)
        except av.FFmpegError:
            raise InputError(f"{self.source}: its color space or pixel format is not supported") from None
        pixels = _apply_display_matrix(pixels, frame).copy()
        return VideoFrame(pixels, self.source.name, timed_frame.frame_index, timed_frame.time)

    def _decode_strided_frames(self, frame_stride: int) -> Generator[TimedFrame | VideoFrame]:
        """Yield every `frame_stride`-th frame, and close the container. Raise `InputError` if any frame is missing.

        Most frames of a live source are dropped, so those are not converted to RGB yet.
        """
        if self.is_live:
            timed_frames = decode_live_frames(self._container, self._stream)
        else:
            timed_frames = FileDecoder(self._container, self._stream, self._path).decode_frames()
        frame_count = 0
        try:
            for timed_frame in timed_frames:
                frame_count += 1
                if timed_frame.frame_index % frame_stride == 0:
                    yield timed_frame if self.is_live else self._convert_to_rgb(timed_frame)
        except (av.FFmpegError, ValueError) as error:
            cause = _describe_error(error) if isinstance(error, av.FFmpegError) else error
            raise InputError(f"{self.source}: only {frame_count:,} frame(s) were read: {cause}") from None
        finally:
            timed_frames.close()
            self._container.close()
        if not frame_count:
            raise InputError(f"{self.source}: it has no frames")

    def read_frames(self, frame_stride: int = 1) -> Generator[VideoFrame | InputError]:
        """Yield every `frame_stride`-th frame, and then an error if any is missing. A thread decodes ahead.

        A live source yields its newest frame, and drops those that arrived while the caller was busy.
        """
        self._has_reader_thread = True
        capacity = 1 if self.is_live else PREFETCH_FRAME_COUNT
        frames = prefetch_in_thread(self._decode_strided_frames(frame_stride), capacity, drop_oldest=self.is_live)
        with closing(frames):
            try:
                for frame in frames:
                    yield self._convert_to_rgb(frame) if isinstance(frame, TimedFrame) else frame
            except InputError as error:
                yield error

"""Encoding of an annotated video as H.264 in MP4, which browsers play."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from ...data.video_decoding import DEFAULT_FRAME_RATE
from ..predictions import Prediction

TICKS_PER_SECOND = 90_000  # MPEG's clock, in which the usual frame intervals are integers
MAX_PENDING_FRAMES = 4
# Without B-frames, the packets are in presentation order, so the last one's duration ends the video.
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "21", "bf": "0"}
BT709 = 1  # the code of both the color primaries and the transfer function


class VideoWriter:
    """Draws and encodes frames in a thread, each at its own `time`. Call `close` to complete the file."""

    def __init__(self, path: Path) -> None:
        """Prepare to write `path`. The first frame determines the size."""
        self._container = av.open(path, "w", "mp4", container_options={"movflags": "+faststart"})
        self._stream: av.VideoStream | None = None
        self._last_pts: int | None = None
        self._last_interval = TICKS_PER_SECOND // DEFAULT_FRAME_RATE
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="frcnn-encoder")
        self._pending: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def _add_stream(self, width: int, height: int) -> av.VideoStream:
        stream = self._container.add_stream("libx264", DEFAULT_FRAME_RATE, ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        codec = stream.cctx
        codec.width, codec.height = width, height
        codec.pix_fmt = "yuv420p"
        codec.time_base = stream.time_base = Fraction(1, TICKS_PER_SECOND)
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries = codec.color_trc = BT709
        return stream

    def _encode_frame(self, prediction: Prediction) -> None:
        pixels = np.asarray(prediction.plot())
        height, width, _ = pixels.shape
        if height % 2 or width % 2:  # 4:2:0 chroma subsampling needs even sizes.
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        self._stream = self._stream or self._add_stream(frame.width, frame.height)
        codec = self._stream.cctx
        frame = frame.reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )

        pts = round((prediction.time or 0) * TICKS_PER_SECOND)
        if self._last_pts is not None:
            pts = max(pts, self._last_pts + 1)  # Live frames can arrive within one tick.
            self._last_interval = pts - self._last_pts
        frame.pts = self._last_pts = pts
        frame.time_base = codec.time_base
        self._write_packets(self._stream.encode(frame))

    def _write_packets(self, packets: list[av.Packet[av.VideoStream]]) -> None:
        for packet in packets:
            packet.duration = self._last_interval  # For all but the last packet, the next one's time replaces this.
            self._container.mux(packet)

    def write_frame(self, prediction: Prediction) -> None:
        """Append the frame of `prediction`, with its boxes. This blocks while `MAX_PENDING_FRAMES` are waiting."""
        self._pending.append(self._executor.submit(self._encode_frame, prediction))
        if len(self._pending) > MAX_PENDING_FRAMES:
            self._error = self._pending.popleft().exception() or self._error

    def has_failed(self) -> bool:
        """Return whether a frame could not be written. `close` raises its error."""
        return self._error is not None

    def close(self) -> None:
        """Encode the waiting frames, and write the file's index."""
        with self._container:
            self._executor.shutdown()
            if self._error:
                raise self._error
            for future in self._pending:
                future.result()
            if self._stream:
                self._write_packets(self._stream.encode())

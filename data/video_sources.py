"""The descriptions of a video input and of its frames. `video.py`, which imports PyAV, decodes them."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..options import InputError

VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"),
    *(".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
ANNOTATED_VIDEO_SUFFIX = ".boxes.mp4"  # `predict` writes these files, which must not be read as input.
CAMERA_PREFIXES = ("/dev/video", "/dev/v4l/", "video=")  # The last is that of a Windows camera's name.
CAMERA_FORMAT_BY_PLATFORM = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}


@dataclass(frozen=True)
class VideoSource:
    """A video file, a URL or a camera."""

    name: str  # for messages and outputs; it has no credentials
    location: Path | str  # a file, a URL, or a device of `camera_format`
    camera_format: str | None = None  # FFmpeg's input device

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_camera(cls, camera: str) -> "VideoSource":
        """Return the source for `camera`: an index, or a device that starts with one of `CAMERA_PREFIXES`."""
        camera_format = CAMERA_FORMAT_BY_PLATFORM.get(sys.platform, "v4l2")
        if not camera.isdecimal():
            return cls(camera, camera, camera_format)
        if camera_format == "dshow":
            raise InputError(f'camera {camera}: Windows selects a camera by its name, as in "video=Integrated Camera"')
        return cls(f"camera {camera}", f"/dev/video{camera}" if camera_format == "v4l2" else camera, camera_format)


@dataclass(frozen=True)
class VideoFrame:
    """One frame, as a player shows it: rotated, and with square pixels."""

    pixels: np.ndarray  # (height, width, 3) uint8 RGB
    source_name: str
    index: int  # from 0, among all frames of the source
    time: float  # seconds since the first frame

import socket
import threading
import time
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from support import write_files
from video_support import LIVE_FRAME_RATE, decode_video, make_frames, serve_files, write_video

from frcnn import InputError
from frcnn.data import video, video_sources
from frcnn.data.video import Video
from frcnn.data.video_sources import VideoSource


def read_frames(location, frame_stride=1):
    with closing(Video(VideoSource(str(location), location))) as source:
        return list(source.read_frames(frame_stride))


def test_frames_have_their_index_and_presentation_time():
    pixels = make_frames(5)
    frames = read_frames(write_video("a%d:b.mov", pixels, [500, 540, 700, 710, 1500], "png"), frame_stride=2)
    assert [frame.index for frame in frames] == [0, 2, 4]
    assert [frame.time for frame in frames] == pytest.approx([0, 0.2, 1])
    np.testing.assert_array_equal([frame.pixels for frame in frames], pixels[::2])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", [False, True])
def test_the_display_matrix_is_applied(degrees, flip):
    [pixels] = make_frames(1)
    path = write_video("a.mov", [pixels], None, "png", lambda stream: stream.set_display_rotation(degrees, hflip=flip))
    rotated = np.rot90(pixels, degrees // 90)
    np.testing.assert_array_equal(read_frames(path)[0].pixels, rotated[:, ::-1] if flip else rotated)


def test_anamorphic_frames_get_square_pixels():
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    [frame] = read_frames(write_video("a.mp4", make_frames(1), configure_stream=set_aspect_ratio))
    assert frame.pixels.shape == (64, 128, 3)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "libx264"), ("mkv", "libx264"), ("ts", "libx264"), ("flv", "libx264"), ("avi", "mpeg4"), ("webm", "vp8")],
)
def test_a_truncated_video_keeps_the_frames_before_the_damage(suffix, codec):
    options = {"movflags": "+faststart"} if suffix == "mp4" else {}
    milliseconds = range(40) if suffix == "avi" else None  # AVI would fill longer intervals with empty frames.
    path = write_video(f"a.{suffix}", make_frames(40, 64, 48), milliseconds, codec, **options)
    expected_frames = read_frames(path)
    assert [frame.index for frame in expected_frames] == list(range(40))
    content = path.read_bytes()
    for fraction in (0.4, 0.6, 0.95):
        path.write_bytes(content[: int(len(content) * fraction)])
        *frames, error = read_frames(path)
        assert isinstance(error, InputError)
        assert str(error).startswith(f"a.{suffix}: only {len(frames)} frame(s) were read: it")
        assert len(frames) >= 40 * fraction - 15
        for actual, expected in zip(frames, expected_frames, strict=False):
            np.testing.assert_array_equal(actual.pixels, expected.pixels)
            assert actual.time == expected.time


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_longer_audio_stream_is_not_a_truncation(suffix):
    def add_audio(video_stream):
        container = video_stream.container
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((2, 24_000), np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*stream.encode(frame), *stream.encode()])

    frames = read_frames(write_video(f"a.{suffix}", make_frames(3), configure_stream=add_audio))
    assert [frame.index for frame in frames] == [0, 1, 2]


def test_a_recording_that_starts_between_keyframes_is_read_from_the_next_one():
    def set_keyframe_interval(stream):
        stream.cctx.options = {"g": "10", "sc_threshold": "0"}

    path = write_video("a.ts", make_frames(30, 64, 48), configure_stream=set_keyframe_interval)
    expected_frames = decode_video(path)[1][10:]
    path.write_bytes(path.read_bytes()[188 * 30 :])
    np.testing.assert_array_equal([frame.pixels for frame in read_frames(path)], expected_frames)


def test_concatenated_files_have_all_frames_at_increasing_times():
    path = write_video("a.ts", make_frames(10))
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_frames(path)] == pytest.approx(np.arange(20) / 25)


def test_decoding_resumes_at_the_keyframe_after_a_corrupt_frame():
    def set_keyframe_interval(stream):
        stream.cctx.options = {"g": "10", "sc_threshold": "0", "bf": "0"}

    path = write_video("a.mp4", make_frames(30, 64, 48), configure_stream=set_keyframe_interval)
    expected_frames = read_frames(path)
    with av.open(path) as container:
        position = list(container.demux())[13].pos
    content = path.read_bytes()
    path.write_bytes(content[:position] + b"\xff" * 8 + content[position + 8 :])
    *frames, error = read_frames(path)
    assert "corrupt at frame 13, so 7 were skipped" in str(error)
    assert [frame.index for frame in frames] == [*range(13), *range(20, 30)]
    for frame in frames:
        np.testing.assert_array_equal(frame.pixels, expected_frames[frame.index].pixels)
        assert frame.time == pytest.approx(frame.index / 25)


@pytest.mark.parametrize(("suffix", "codec"), [("wmv", "wmv2"), ("flv", "flv")])
def test_a_low_frame_rate_is_not_a_truncation(suffix, codec):
    frames = read_frames(write_video(f"a.{suffix}", make_frames(4), range(0, 4000, 1000), codec))
    assert [frame.time for frame in frames] == pytest.approx([0, 1, 2, 3])


def test_an_unsupported_color_space_is_an_input_error():
    def set_color_space(stream):
        stream.cctx.options = {"x264-params": "colormatrix=bt2020c"}

    [error] = read_frames(write_video("a.mp4", make_frames(1), configure_stream=set_color_space))
    assert str(error) == "a.mp4: its color space or pixel format is not supported"


@pytest.mark.parametrize(("last_line", "is_live"), [("", True), ("#EXT-X-ENDLIST\n", False)])
def test_an_hls_playlist_is_live_unless_it_ends(last_line, is_live):
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\na.ts\n" + last_line
    files = {"/a.m3u8": ("application/x-mpegurl", playlist.encode())}
    files["/a.ts"] = "video/mp2t", write_video("a.ts", make_frames(150, 32, 32)).read_bytes()
    with serve_files(files) as server, closing(Video(VideoSource("a", f"{server.url}/a.m3u8"))) as source:
        assert source.is_live == is_live


def test_a_file_that_is_not_a_video_raises():
    content = write_video("a.mp4", make_frames(9)).read_bytes()  # Its index is at the end.
    write_files(".", {"empty.mp4": "", "text.mp4": "text", "no_index.mp4": content[: len(content) // 2]})
    for name in ("empty.mp4", "text.mp4", "no_index.mp4"):
        with pytest.raises(InputError, match=f"{name}: it cannot be opened as a video"):
            read_frames(Path(name))


def test_a_playlist_file_opens_no_url():
    with serve_files() as server:
        write_files(
            ".", {"a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.ts\n#EXT-X-ENDLIST\n"}
        )
        with pytest.raises(InputError, match="cannot be opened"):
            read_frames(Path("a.m3u8"))
    assert server.authorizations == []


def test_a_file_on_a_server_loses_no_frame():
    path = write_video("a.mp4", make_frames(20), movflags="+faststart")
    with serve_files({"/a.mp4": ("video/mp4", path.read_bytes())}) as server:
        frames = read_frames(f"{server.url}/a.mp4")
    np.testing.assert_array_equal([frame.pixels for frame in frames], decode_video(path)[1])


def test_a_live_stream_drops_the_frames_that_arrive_while_the_caller_is_busy():
    with serve_files() as server, closing(Video(VideoSource("live", f"{server.url}/live"))) as source:
        assert source.is_live
        with closing(source.read_frames()) as frames:
            first_frame = next(frames)
            time.sleep(50 / LIVE_FRAME_RATE)
            second_frame = next(frames)
    assert second_frame.index - first_frame.index > 5
    assert second_frame.time > first_frame.time
    assert abs(int(second_frame.pixels[0, 0, 0]) - second_frame.index % 256) <= 2
    assert "frcnn-prefetch" not in [thread.name for thread in threading.enumerate()]


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match="no data arrived"):
        read_frames(f"rtsp://127.0.0.1:{server.getsockname()[1]}/stream")


@pytest.mark.parametrize(
    ("platform", "camera", "expected"),
    [
        ("linux", "2", ("/dev/video2", "v4l2")),
        ("darwin", "0", ("0", "avfoundation")),
        ("win32", "video=USB Camera", ("video=USB Camera", "dshow")),
    ],
)
def test_a_camera_selects_the_input_device_of_the_platform(monkeypatch, platform, camera, expected):
    with monkeypatch.context() as patch:
        patch.setattr(video_sources.sys, "platform", platform)
        source = VideoSource.from_camera(camera)
    assert (source.location, source.camera_format) == expected


def test_an_input_device_is_live():
    with closing(Video(VideoSource("camera", "testsrc=size=96x64:duration=0.2", "lavfi"))) as source:
        frames = list(source.read_frames())
    assert source.is_live
    assert (frames[-1].index, frames[-1].pixels.shape) == (4, (64, 96, 3))

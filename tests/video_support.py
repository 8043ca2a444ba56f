"""Small videos, and a server on the loopback interface that serves files and a live stream."""

import io
import itertools
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
from PIL import Image
from support import make_random_image

LIVE_FRAME_RATE = 100


def write_video(path, frames, milliseconds=None, codec="libx264", configure_stream=None, **container_options):
    """Write the RGB arrays `frames`, at the times `milliseconds` or at 25 per second. `codec="png"` is lossless."""
    with av.open(Path(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25)
        stream.cctx.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        stream.cctx.time_base = Fraction(1, 1000)
        for index, (pixels, pts) in enumerate(zip(frames, milliseconds or itertools.count(0, 40), strict=False)):
            if index == 0:
                stream.cctx.height, stream.cctx.width, _ = pixels.shape
                if configure_stream:
                    configure_stream(stream)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = pts, stream.cctx.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def make_frames(frame_count, width=96, height=64):
    return [make_random_image(width, height, seed) for seed in range(frame_count)]


def decode_video(path):
    """Return the times and the stored RGB pixels of the frames in `path`."""
    with av.open(Path(path)) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def encode_image(pixels, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


class RequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, and at /live an MJPEG stream whose frame i has the gray level i % 256."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.authorizations.append(self.headers["Authorization"])
        path = self.path.partition("?")[0]
        if path == "/live":
            with suppress(ConnectionError):
                self.send_live_stream()
        elif path in self.server.files:
            content_type, content = self.server.files[path]
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content)
        else:
            self.send_error(404)

    def send_live_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for index in itertools.count():
            content = encode_image(np.full((64, 96, 3), index % 256, np.uint8), "JPEG")
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}\r\n\r\n"
            self.wfile.write(header.encode() + content + b"\r\n")
            time.sleep(1 / LIVE_FRAME_RATE)


@contextmanager
def serve_files(files=None):
    """Yield a server whose `url` serves `files`: a path -> its content type and bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.files = files or {}
        server.authorizations = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

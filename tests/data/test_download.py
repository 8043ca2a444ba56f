"""Downloads, against a mock HTTP server on loopback."""

import errno
import hashlib
import io
import multiprocessing
import os
import signal
import socket
import ssl
import tarfile
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from PIL import Image
from support import get_cli_error, make_random_image, make_tiny_config, make_voc_xml
from torchvision.datasets.voc import DATASET_YEAR_DICT

from frcnn import InputError, TrainConfig
from frcnn.data import download
from frcnn.data.split_loading import load_training_splits
from frcnn.model.backbones.vgg16 import VGG16Backbone
from frcnn.utils.checkpoint import pretrained

TRAINVAL_TAR, TEST_TAR = (DATASET_YEAR_DICT[key]["filename"] for key in ("2007", "2007-test"))
DATASETS_DIRECTORY = Path("datasets")


def make_split_files(split, seed):
    image = io.BytesIO()
    Image.fromarray(make_random_image(96, 64, seed)).save(image, "png")
    files = {f"JPEGImages/{split}.png": image.getvalue(), f"Annotations/{split}.xml": make_voc_xml().encode()}
    files[f"ImageSets/Main/{split}.txt"] = f"{split}\n".encode()
    return {f"VOCdevkit/VOC2007/{name}": content for name, content in files.items()}


def make_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar_file:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar_file.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


FILES_BY_ARCHIVE = {TRAINVAL_TAR: make_split_files("trainval", 0), TEST_TAR: make_split_files("test", 1)}
ARCHIVES = {name: make_archive(files) for name, files in FILES_BY_ARCHIVE.items()}


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = self.path.rpartition("/")[2]
        if self.path.startswith("/redirect/"):
            return self.send_headers(302, {"Location": f"/{name}"})
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.requests.append((name, offset))
        if server.error_status:
            return self.send_headers(server.error_status, {"Content-Length": 0})
        content = server.archives[name]
        if not (offset and server.supports_range):
            self.send_headers(200, {"Content-Length": len(content)})
            offset = 0
        elif offset >= len(content):
            return self.send_headers(416, {"Content-Length": 0})
        else:
            offset += server.range_shift
            content_range = f"bytes {offset}-{len(content) - 1}/{len(content)}"
            self.send_headers(206, {"Content-Length": len(content) - offset, "Content-Range": content_range})
        byte_limit = server.byte_limits.pop(0) if server.byte_limits else None
        self.wfile.write(content[offset:][:byte_limit])
        server.close_allowed.wait(10)

    def do_HEAD(self):
        self.send_headers(self.server.error_status, {"Content-Length": 0})

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class ArchiveServer(ThreadingHTTPServer):
    error_status = None
    supports_range = True
    range_shift = 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ArchiveHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.archives = dict(ARCHIVES)
        self.requests = []  # (file name, first requested byte)
        self.byte_limits = []  # The next response bodies are truncated to these lengths.
        self.close_allowed = threading.Event()  # While it is cleared, a truncated response stalls.
        self.close_allowed.set()


def set_base_url(monkeypatch, base_url):
    for key, name in (("2007", TRAINVAL_TAR), ("2007-test", TEST_TAR)):
        monkeypatch.setitem(DATASET_YEAR_DICT[key], "url", f"{base_url}/{name}")
        monkeypatch.setitem(DATASET_YEAR_DICT[key], "md5", hashlib.md5(ARCHIVES[name]).hexdigest())


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Every test uses this fixture, so that none can reach the real host or a proxy."""
    resolve_address = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the test tried to connect to {host}")
        return resolve_address(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", 0)
    with ArchiveServer() as server:
        set_base_url(monkeypatch, server.url)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.close_allowed.set()
        server.shutdown()


def write_archives(archives):
    DATASETS_DIRECTORY.mkdir(exist_ok=True)
    for name, content in archives.items():
        (DATASETS_DIRECTORY / name).write_bytes(content)


def list_archives():
    return {path.name for path in DATASETS_DIRECTORY.glob("*.tar")}


def assert_download_succeeds(remaining_archives=()):
    assert Path(download.download_voc2007()) == DATASETS_DIRECTORY / "VOCdevkit/VOC2007"
    for name, content in (FILES_BY_ARCHIVE[TRAINVAL_TAR] | FILES_BY_ARCHIVE[TEST_TAR]).items():
        assert (DATASETS_DIRECTORY / name).read_bytes() == content
    assert list_archives() == set(remaining_archives)


def get_error_message():
    with pytest.raises(InputError) as exception_info:
        download.download_voc2007()
    assert not download.COMPLETION_MARKER.exists()
    return str(exception_info.value)


def make_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def test_training_downloads_once_and_deletes_archives(server):
    for _ in range(2):
        assert [annotation.id for annotation in load_training_splits(TrainConfig()).train.annotations] == ["trainval"]
    assert_download_succeeds()
    assert server.requests == [(TRAINVAL_TAR, 0), (TEST_TAR, 0)]


def test_truncated_transfer_is_retried_while_it_progresses(server, monkeypatch):
    set_base_url(monkeypatch, f"{server.url}/redirect")
    server.byte_limits = [1000, 2000, 1]
    assert_download_succeeds()
    assert server.requests == [
        (TRAINVAL_TAR, 0),
        (TRAINVAL_TAR, 1000),
        (TRAINVAL_TAR, 3000),
        (TRAINVAL_TAR, 3001),
        (TEST_TAR, 0),
    ]


def test_next_invocation_resumes(server):
    server.byte_limits = [1000, 0]
    message = get_error_message()
    assert "connection closed" in message and TRAINVAL_TAR in message and "offline" not in message
    assert_download_succeeds()
    assert server.requests == [(TRAINVAL_TAR, 0), (TRAINVAL_TAR, 1000), (TRAINVAL_TAR, 1000), (TEST_TAR, 0)]


def test_progress_counts_resumed_bytes(monkeypatch):
    progress_bars = []
    make_progress_bar = download.make_progress_bar

    def record_progress_bar(*arguments):
        progress_bars.append(make_progress_bar(*arguments))
        return progress_bars[-1]

    monkeypatch.setattr(download, "make_progress_bar", record_progress_bar)
    write_archives({TRAINVAL_TAR: ARCHIVES[TRAINVAL_TAR][:1000]})
    assert_download_succeeds()
    size = len(ARCHIVES[TRAINVAL_TAR])
    assert (progress_bars[0].initial, progress_bars[0].n, progress_bars[0].total) == (1000, size, size)


def test_server_without_range_support_restarts_transfer(server):
    server.supports_range = False
    server.byte_limits = [1000] * 9
    assert "connection closed" in get_error_message() and len(server.requests) == 2
    server.byte_limits = []
    assert_download_succeeds()
    assert server.requests[2:] == [(TRAINVAL_TAR, 1000), (TEST_TAR, 0)]


def test_wrong_range_is_not_appended(server):
    write_archives({TRAINVAL_TAR: ARCHIVES[TRAINVAL_TAR][:1000]})
    server.range_shift = 7
    assert "expected one from byte 1000" in get_error_message()
    assert (DATASETS_DIRECTORY / TRAINVAL_TAR).stat().st_size == 1000


@pytest.mark.parametrize("extra_bytes", [-1000, 0, 1000], ids=["partial", "full size, HTTP 416", "longer, HTTP 416"])
def test_corrupt_archive_is_downloaded_again(server, extra_bytes):
    size = len(ARCHIVES[TRAINVAL_TAR]) + extra_bytes
    write_archives({TRAINVAL_TAR: b"x" * size})
    assert_download_succeeds()
    assert server.requests == [(TRAINVAL_TAR, size), (TRAINVAL_TAR, 0), (TEST_TAR, 0)]


def test_wrong_checksum_extracts_nothing(server):
    server.archives[TEST_TAR] = b"<html>Log in</html>"
    message = get_error_message()
    assert "wrong checksum" in message and TEST_TAR in message
    assert list_archives() == {TRAINVAL_TAR} and not (DATASETS_DIRECTORY / "VOCdevkit").exists()
    assert server.requests == [(TRAINVAL_TAR, 0), (TEST_TAR, 0)]


@pytest.mark.parametrize("status", [403, 404, 416, 500, 503])
def test_http_error_names_status(server, status):
    server.error_status = status
    message = get_error_message()
    assert f"HTTP {status}" in message and server.url in message and "offline" not in message
    assert len(server.requests) == 1


def test_http_error_keeps_partial_archive(server):
    write_archives({TRAINVAL_TAR: ARCHIVES[TRAINVAL_TAR][:1000]})
    server.error_status = 503
    get_error_message()
    assert (DATASETS_DIRECTORY / TRAINVAL_TAR).stat().st_size == 1000


def test_stalled_transfer_times_out_and_keeps_its_bytes(server, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.4)
    server.byte_limits = [1000, 0]
    server.close_allowed.clear()
    assert "timed out" in get_error_message()
    assert (DATASETS_DIRECTORY / TRAINVAL_TAR).stat().st_size == 1000


def test_connection_refused_error_is_reported(monkeypatch):
    with socket.socket() as bound_socket:  # bound but not listening
        bound_socket.bind(("127.0.0.1", 0))
        set_base_url(monkeypatch, f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        assert "connection was refused" in get_error_message()


def test_tls_failure_is_reported(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", make_failing_function(ssl.SSLCertVerificationError(1, "expired")))
    assert "TLS connection failed" in get_error_message()


def test_dns_failure_lists_alternatives(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", make_failing_function(socket.gaierror(-2, "Name or service not known")))
    message = get_cli_error("train", env="voc")
    assert all(word in message for word in ("DNS", "offline", "--voc_data_dir", "demo")) and not Path("runs").exists()


def test_full_disk_during_download_is_reported(monkeypatch):
    open_path = Path.open

    class FullDiskFile(io.BytesIO):
        write = make_failing_function(OSError(errno.ENOSPC, "No space left on device"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: open_path(path, mode) if mode == "rb" else FullDiskFile())
        message = get_error_message()
    assert "disk is full" in message and str(DATASETS_DIRECTORY / TRAINVAL_TAR) in message
    assert_download_succeeds()


def test_full_disk_during_extraction_keeps_archives(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "copyfileobj", make_failing_function(OSError(errno.ENOSPC, "No space left on device")))
        message = get_error_message()
    assert "could not extract" in message and "disk is full" in message
    assert_download_succeeds()
    assert len(server.requests) == 2


def test_unusable_datasets_directory_is_reported():
    DATASETS_DIRECTORY.touch()
    assert f"could not write to {DATASETS_DIRECTORY.resolve()}" in get_error_message()


def test_member_outside_datasets_directory_is_rejected(server, monkeypatch):
    server.archives[TEST_TAR] = make_archive({"../outside": b"x"})
    monkeypatch.setitem(DATASET_YEAR_DICT["2007-test"], "md5", hashlib.md5(server.archives[TEST_TAR]).hexdigest())
    assert "could not extract" in get_error_message() and not Path("outside").exists()


def test_previous_release_archives_are_reused(server):
    write_archives(
        {
            TRAINVAL_TAR: ARCHIVES[TRAINVAL_TAR],
            TEST_TAR: ARCHIVES[TEST_TAR][:1000],
            "VOCmine-2007.tar": ARCHIVES[TEST_TAR],
        }
    )
    assert_download_succeeds(["VOCmine-2007.tar"])
    assert server.requests == [(TEST_TAR, 1000)]


def test_archives_beside_complete_dataset_are_deleted(server):
    assert_download_succeeds()
    write_archives(ARCHIVES)
    assert_download_succeeds()
    assert len(server.requests) == 2


def test_unverified_archives_beside_complete_dataset_are_kept():
    assert_download_succeeds()
    write_archives({TRAINVAL_TAR: ARCHIVES[TRAINVAL_TAR], TEST_TAR: ARCHIVES[TEST_TAR] + bytes(512)})
    edited_file = DATASETS_DIRECTORY / "VOCdevkit/VOC2007/Annotations/trainval.xml"
    edited_file.write_text("edited")
    download.download_voc2007()
    assert list_archives() == {TRAINVAL_TAR, TEST_TAR} and edited_file.read_text() == "edited"


def test_symlinked_archive_is_never_modified(server):
    DATASETS_DIRECTORY.mkdir()
    target = Path("user.tar").resolve()
    target.write_bytes(ARCHIVES[TRAINVAL_TAR][:1000])
    (DATASETS_DIRECTORY / TRAINVAL_TAR).symlink_to(target)
    assert "symbolic link" in get_error_message() and target.stat().st_size == 1000
    target.write_bytes(ARCHIVES[TRAINVAL_TAR])
    assert_download_succeeds([TRAINVAL_TAR])
    assert server.requests == [(TEST_TAR, 0)]


def start_forked_process(function):
    """Fork, which keeps the mock URLs and takes milliseconds, whereas a new interpreter imports torch for seconds."""
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    return process


ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@ignore_fork_warning
@pytest.mark.parametrize("has_stale_marker", [False, True])
def test_sigkill_during_extraction_is_recovered(server, has_stale_marker):
    def install_until_sigkill():
        tarfile.copyfileobj = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        download.download_voc2007()

    if has_stale_marker:
        DATASETS_DIRECTORY.mkdir()
        download.COMPLETION_MARKER.touch()
    process = start_forked_process(install_until_sigkill)
    process.join(30)
    assert process.exitcode == -signal.SIGKILL and download.VOC2007_DIRECTORY.is_dir()
    assert_download_succeeds()
    assert len(server.requests) == 2


@ignore_fork_warning
def test_concurrent_processes_download_once(server):
    barrier = multiprocessing.get_context("fork").Barrier(3)

    def install_after_barrier():
        download.RETRY_DELAY_SECONDS = 0.1  # The first process holds the lock at least this long.
        barrier.wait(30)
        download.download_voc2007()
        assert all(
            (DATASETS_DIRECTORY / name).read_bytes() == content for name, content in FILES_BY_ARCHIVE[TEST_TAR].items()
        )

    server.byte_limits = [1000]
    processes = [start_forked_process(install_after_barrier) for _ in range(3)]
    for process in processes:
        process.join(30)
    assert [process.exitcode for process in processes] == [0, 0, 0] and not list_archives()
    assert server.requests == [(TRAINVAL_TAR, 0), (TRAINVAL_TAR, 1000), (TEST_TAR, 0)]


def get_vgg16_error_message(monkeypatch, download_function):
    monkeypatch.setattr(pretrained, "find_cached_weights", lambda _: None)
    monkeypatch.setattr(pretrained, "hf_hub_download", download_function)
    with pytest.raises(InputError, match="--pretrained_path") as exception_info:
        pretrained.load_pretrained_backbone(make_tiny_config("data", "run", pretrained_path=None), ("a",))
    return str(exception_info.value)


@pytest.fixture
def hub_download(server, monkeypatch):
    """The real client, directed at the mock server, without retry delays, credentials or telemetry."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # This overflows `select`.
    assert huggingface_hub.hf_hub_url(VGG16Backbone.pretrained.hub_id, "file", endpoint=server.url).startswith(
        server.url
    )
    huggingface_hub.close_session()  # A session reads the proxy variables when it is created.
    yield partial(huggingface_hub.hf_hub_download, endpoint=server.url, cache_dir="cache", token=False)
    huggingface_hub.close_session()


@pytest.mark.parametrize("status", [403, 404, 503])
def test_vgg16_http_error_names_status(server, monkeypatch, hub_download, status):
    server.error_status = status
    message = get_vgg16_error_message(monkeypatch, hub_download)
    assert f"HTTP {status}" in message and "offline" not in message


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (socket.gaierror(-2, "Name or service not known"), "DNS lookup failed"),
        (OSError(errno.ENETUNREACH, "Network is unreachable"), "no route"),
        (ConnectionRefusedError(), "connection was refused"),
        (TimeoutError(), "timed out"),
    ],
)
def test_vgg16_connection_error_is_reported(monkeypatch, hub_download, error, expected):
    monkeypatch.setattr(socket, "getaddrinfo", make_failing_function(error))
    assert expected in get_vgg16_error_message(monkeypatch, hub_download)


def test_vgg16_offline_mode_is_reported(monkeypatch, hub_download):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in get_vgg16_error_message(monkeypatch, hub_download)


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError(errno.ENOSPC, "No space left on device"), "disk is full"), (RuntimeError("bad chunk"), "bad chunk")],
)
def test_vgg16_local_error_is_reported(monkeypatch, error, expected):
    message = get_vgg16_error_message(monkeypatch, make_failing_function(error))
    assert expected in message and "offline" not in message

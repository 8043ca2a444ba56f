"""PASCAL VOC2007, downloaded once from its official host. An interrupted download resumes."""

import errno
import hashlib
import logging
import os
import re
import socket
import ssl
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, IncompleteRead, responses
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock, Timeout

from ..options import InputError
from .progress import make_progress_bar

logger = logging.getLogger(__name__)

DATASETS_DIRECTORY = Path("datasets")
VOC2007_DIRECTORY = DATASETS_DIRECTORY / "VOCdevkit" / "VOC2007"
COMPLETION_MARKER = DATASETS_DIRECTORY / "VOC2007.complete"
TIMEOUT_SECONDS = 30.0  # per connection attempt and per read
RETRY_DELAY_SECONDS = 1.0
CHUNK_BYTES = 2**20


class Archive(NamedTuple):
    """A tar file to download: its URL, its local path and its expected checksum."""

    url: str
    path: Path
    md5: str


def _get_http_status(error: BaseException) -> int | None:
    if isinstance(error, HTTPError):
        return error.code
    response = getattr(error, "response", None)  # The errors of huggingface_hub have this attribute.
    return getattr(response, "status_code", None)


def _describe_http_status(status: int) -> str:
    description = f"the server returned HTTP {status} {responses.get(status, '')}".rstrip()
    if status in (401, 403, 407):
        return f"{description} (the host or a proxy denies access)"
    if status == 429 or status >= 500:
        return f"{description} (try again later)"
    return description


def describe_download_error(error: BaseException) -> str:
    """Return the cause of a failed download. HTTP clients wrap it, so this searches the exception chain of `error`."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for cause in chain:
        if status := _get_http_status(cause):
            return _describe_http_status(status)
        match cause:
            case socket.gaierror():
                return f"the DNS lookup failed ({cause.strerror}); is this machine offline?"
            case OSError(errno=errno.ENETUNREACH | errno.EHOSTUNREACH):
                return "there is no route to the host; is this machine offline?"
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return f"the disk is full ({cause.strerror})"
            case TimeoutError():
                return "the connection timed out"
            case ConnectionRefusedError():
                return "the connection was refused"
            case IncompleteRead() | ConnectionResetError() | ConnectionAbortedError() | ssl.SSLEOFError():
                return "the connection closed before the transfer was complete"
            case ssl.SSLError():
                return f"the TLS connection failed ({cause})"
    return str(chain[-1]).rstrip(".") or type(chain[-1]).__name__


def _get_archives() -> list[Archive]:
    from torchvision.datasets.voc import DATASET_YEAR_DICT  # slow to import

    entries = (DATASET_YEAR_DICT[key] for key in ("2007", "2007-test"))
    return [Archive(entry["url"], DATASETS_DIRECTORY / entry["filename"], entry["md5"]) for entry in entries]


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _has_expected_md5(archive: Archive) -> bool:
    if not archive.path.is_file():
        return False
    with archive.path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == archive.md5


def _request_remaining_bytes(archive: Archive) -> None:
    """Append the bytes that `archive.path` lacks, with one request. Raise IncompleteRead if some do not arrive."""
    offset = _get_file_size(archive.path)
    headers = {"User-Agent": "frcnn"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    try:
        response = urlopen(Request(archive.url, headers=headers), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code == 416 and offset:  # The file is at least as long as the server's; the caller verifies its MD5.
            return
        raise
    with response:
        if response.status == 206:
            content_range = response.headers.get("Content-Range", "")
            if not (range_match := re.fullmatch(rf"bytes {offset}-\d+/(\d+)", content_range)):
                raise HTTPException(f"the server sent the range {content_range!r}, expected one from byte {offset}")
            total_bytes = int(range_match[1])
        else:  # The server ignores Range and sends the whole file.
            offset = 0
            total_bytes = response.length or 0
        with (
            archive.path.open("ab" if offset else "wb") as file,
            make_progress_bar((), archive.path.name, total_bytes, "B", offset) as progress_bar,
        ):
            progress_bar.unit_scale = True
            while chunk := response.read1(CHUNK_BYTES):
                file.write(chunk)
                progress_bar.update(len(chunk))
    if _get_file_size(archive.path) < total_bytes:
        raise IncompleteRead(b"")


def _transfer_with_retries(archive: Archive) -> None:
    """Repeat a failed request as long as the previous one increased the size of `archive.path`."""
    while True:
        previous_size = _get_file_size(archive.path)
        try:
            return _request_remaining_bytes(archive)
        except (OSError, HTTPException) as error:
            if _get_file_size(archive.path) <= previous_size:
                raise
            logger.info(f"{archive.path.name}: {describe_download_error(error)}. Retrying.")
        time.sleep(RETRY_DELAY_SECONDS)


def _download_archive(archive: Archive) -> None:
    """Complete `archive.path` and verify its MD5. If a resumed file fails, download it once more from byte 0."""
    if _has_expected_md5(archive):
        return
    if archive.path.is_symlink():  # Its target is the user's file, and is never modified.
        raise InputError(f"{archive.path}: the symbolic link's target does not have the MD5 {archive.md5}")
    attempt_count = 2 if _get_file_size(archive.path) else 1
    for _ in range(attempt_count):
        offset = _get_file_size(archive.path)
        logger.info(f"Downloading {archive.url}" + (f", resuming at {offset / 1e6:.0f} MB" if offset else ""))
        _transfer_with_retries(archive)
        if _has_expected_md5(archive):
            return
        logger.info(f"{archive.path}: wrong checksum; deleting it")
        archive.path.unlink()
    raise HTTPException(f"wrong checksum, expected MD5 {archive.md5} (a proxy or the host sent different content)")


def _extract_archive(archive: Archive) -> None:
    with tarfile.open(archive.path) as tar_file:
        members = tar_file.getmembers()
        with make_progress_bar(members, f"Extracting {archive.path.name}", len(members), "file") as progress_bar:
            tar_file.extractall(DATASETS_DIRECTORY, progress_bar, filter="data")


def _delete_extracted_archive(archive: Archive) -> None:
    """Delete `archive.path` if it has the expected MD5 and all its files are on disk with the expected sizes.

    A symbolic link belongs to the user and is kept, as is an archive that cannot be read or deleted.
    """
    with suppress(OSError, tarfile.TarError):
        if archive.path.is_symlink():
            return
        with tarfile.open(archive.path) as tar_file:
            files = (member for member in tar_file if member.isfile())
            is_extracted = all((DATASETS_DIRECTORY / file.name).stat().st_size == file.size for file in files)
        if is_extracted and _has_expected_md5(archive):
            archive.path.unlink()
            logger.info(f"Deleted {archive.path}, which is extracted")


def _is_installed() -> bool:
    # The order matters without the lock: an installing process removes a stale marker before it creates the directory.
    return VOC2007_DIRECTORY.is_dir() and COMPLETION_MARKER.exists()


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    """Raise an InputError that names `action` and the cause of its failure."""
    try:
        yield
    except (OSError, HTTPException, tarfile.TarError) as error:
        raise InputError(
            f"VOC2007: could not {action}: {describe_download_error(error)}.\n"
            "Run the command again to resume, point --voc_data_dir at a copy of VOC2007 or at your own annotated "
            "images, or try the `demo` command."
        ) from None


def _install_dataset() -> None:
    """Download and extract both archives. The marker is written last, so an interrupted extraction is repeated."""
    COMPLETION_MARKER.unlink(missing_ok=True)
    logger.info(f"Installing PASCAL VOC2007 in {DATASETS_DIRECTORY.resolve()} (870 MB; twice that during extraction)")
    archives = _get_archives()
    for archive in archives:
        with _translate_errors(f"download {archive.url} to {archive.path}"):
            _download_archive(archive)
    for archive in archives:
        with _translate_errors(f"extract {archive.path}"):
            _extract_archive(archive)
    COMPLETION_MARKER.touch()


def download_voc2007() -> str:
    """Return the directory of VOC2007, after downloading it if necessary. Other processes wait for the first."""
    if not _is_installed():
        with _translate_errors(f"write to {DATASETS_DIRECTORY.resolve()}"):
            DATASETS_DIRECTORY.mkdir(exist_ok=True)
            lock = FileLock(DATASETS_DIRECTORY / "VOC2007.lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                logger.info("Waiting for another process that is downloading VOC2007")
                lock.acquire()
            try:
                if not _is_installed():
                    _install_dataset()
            finally:
                lock.release()
    # This includes the archives that frcnn 0.5 kept, and those of a process that was killed at this point.
    if any(DATASETS_DIRECTORY.glob("VOC*2007.tar")) and os.access(DATASETS_DIRECTORY, os.W_OK):
        for archive in _get_archives():
            _delete_extracted_archive(archive)
    return str(VOC2007_DIRECTORY)

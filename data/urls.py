"""URLs as input: downloading an image, and removing credentials from the name that outputs show."""

import base64
import re
from http.client import HTTPException, InvalidURL
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from ..options import InputError
from .download import describe_download_error
from .image_files import EncodedImage

TIMEOUT_SECONDS = 10
MAX_DOWNLOAD_BYTES = 512 * 2**20
HTTP_SCHEMES = ("http", "https")
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "tcp", "udp")

_URL_PATTERN = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_USER_INFO_PATTERN = re.compile(r"(?<=://)[^/?#]*@")
# A password with an unescaped /, ? or # makes the URL invalid, and would appear in the error message.
_INVALID_USER_INFO_PATTERN = re.compile(r"(?<=://)[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@")
_SECRET_PARAMETER_PATTERN = re.compile(
    r"([?&;_/][\w-]*(?:pass|pw|token|key|sig|secret|auth|credential)[\w-]*=)[^&;#]*", re.IGNORECASE
)
_VIDEO_CONTENT_TYPE_PATTERN = re.compile(r"video/|multipart/|.*mpegurl")


def get_url_scheme(text: str) -> str | None:
    """Return the scheme of `text` in lowercase, or None if it is not a URL."""
    match = _URL_PATTERN.match(text)
    return match[1].lower() if match else None


def redact_url(url: str) -> str:
    """Return `url` without its user name and password, and without the values of parameters such as `token`."""
    url = _INVALID_USER_INFO_PATTERN.sub("", _USER_INFO_PATTERN.sub("", url, count=1), count=1)
    return _SECRET_PARAMETER_PATTERN.sub(r"\1***", url)


def get_url_file_name(url: str) -> str:
    """Return the last component of the path of `url`, which may be empty."""
    path = url.partition("://")[2].partition("/")[2]
    return unquote(re.split(r"[?#]", path)[0]).rpartition("/")[2]


def _make_request(url: str) -> Request:
    """Return a request for `url`. Its credentials are sent to its own host, and not after a redirect."""
    ascii_url = quote(_USER_INFO_PATTERN.sub("", url, count=1), safe="%/:=&?~#+!$,;'@()*[]")
    request = Request(ascii_url, headers={"User-Agent": "frcnn"})  # Many hosts reject urllib's default.
    parts = urlsplit(url)
    if parts.username:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
    return request


def download_image(url: str) -> EncodedImage | None:
    """Return the file at the HTTP or HTTPS `url`, or None if the server declares it a video."""
    name = redact_url(url)
    try:
        with urlopen(_make_request(url), timeout=TIMEOUT_SECONDS) as response:
            if _VIDEO_CONTENT_TYPE_PATTERN.match(response.headers.get_content_type()):
                return None
            if (response.length or 0) <= MAX_DOWNLOAD_BYTES:
                content = response.read(MAX_DOWNLOAD_BYTES + 1) if response.length is None else response.read()
                if len(content) <= MAX_DOWNLOAD_BYTES:
                    return EncodedImage(name, content)
    except (OSError, HTTPException, ValueError) as error:
        is_invalid = isinstance(error, InvalidURL | ValueError) and not isinstance(error, OSError)
        cause = "it is not a valid URL" if is_invalid else describe_download_error(error)  # The former quotes it.
        raise InputError(f"{name}: it could not be downloaded: {cause}") from None
    raise InputError(f"{name}: it is larger than the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB")

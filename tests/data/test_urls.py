import pytest
from video_support import serve_files

from frcnn import InputError
from frcnn.data import urls
from frcnn.data.urls import download_image, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p@ss@camera:554/a@b", "rtsp://camera:554/a@b"),
        ("rtsp://admin:pa/ss@camera/a?pw=b", "rtsp://camera/a?pw=***"),
        ("http://host?mail=a@b/c.jpg", "http://host?mail=a@b/c.jpg"),
        ("http://host/a.jpg?id=3&X-Amz-Signature=abc&pwd=1", "http://host/a.jpg?id=3&X-Amz-Signature=***&pwd=***"),
        ("rtsp://host/user=admin_password=secret&channel=1", "rtsp://host/user=admin_password=***&channel=1"),
    ],
)
def test_credentials_are_redacted(url, expected):
    assert redact_url(url) == expected


def test_credentials_are_sent_and_not_shown():
    with serve_files({"/caf%C3%A9%20a.png": ("image/png", b"content")}) as server:
        image = download_image(server.url.replace("://", "://user:secret@") + "/café a.png")
    assert (image.name, image.content) == (f"{server.url}/café a.png", b"content")
    assert server.authorizations == ["Basic dXNlcjpzZWNyZXQ="]


def test_a_failed_download_names_the_url_and_the_cause(monkeypatch):
    monkeypatch.setattr(urls, "MAX_DOWNLOAD_BYTES", 4)
    with serve_files({"/large.png": ("image/png", b"content")}) as server:
        with pytest.raises(InputError, match=r"/absent\.png\?token=\*\*\*: it could not be downloaded: .*404"):
            download_image(f"{server.url}/absent.png?token=secret")
        with pytest.raises(InputError, match=r"/large\.png: it is larger than the limit"):
            download_image(f"{server.url}/large.png")

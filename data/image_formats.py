"""The image formats that are decoded, and those that are only recognized, so that an error can name them."""

from pathlib import PurePath

# The keys are Pillow's format names. A file's content selects its decoder, and its suffix does not.
SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "BMP": (".bmp",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k", ".jpf", ".jpx", ".jpeg2000"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
}
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef"),
    *(".nrw", ".orf", ".pef", ".raf", ".rw2", ".sr2", ".srw", ".x3f"),
)
SUFFIXES_BY_UNSUPPORTED_FORMAT = {
    "HEIC": (".heic", ".heif", ".hif"),  # The wheels of pillow-heif, the maintained decoder, are under the GPL.
    "JPEG XL": (".jxl",),
    "DICOM": (".dcm", ".dicom"),
    "OpenEXR": (".exr",),
    "FITS": (".fits",),
    "Photoshop": (".psd",),
    "TGA": (".tga",),
    "camera RAW": RAW_SUFFIXES,
}
FORMATS = tuple(SUFFIXES_BY_FORMAT)
SUPPORTED_SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
UNSUPPORTED_SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_UNSUPPORTED_FORMAT.values() for suffix in suffixes)

_HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc")  # at offset 4


def describe_unsupported_format(format_name: str) -> str:
    """Return the cause and the remedy for a file in the unsupported format `format_name`."""
    return f"its format, {format_name}, is not supported; convert it to JPEG, PNG or TIFF"


def describe_unidentified_file(path: PurePath, content: bytes) -> str:
    """Return why the file `path` with `content`, which matches none of `FORMATS`, cannot be read."""
    if content.startswith(_HEIC_SIGNATURES, 4):  # Phones also export HEIC files with the suffix .jpg.
        return describe_unsupported_format("HEIC")
    if content.startswith((b"PF\n", b"PF\r")):  # Pillow decodes only grayscale PFM.
        return describe_unsupported_format("color PFM")
    for format_name, suffixes in SUFFIXES_BY_UNSUPPORTED_FORMAT.items():
        if path.suffix.lower() in suffixes:
            return describe_unsupported_format(format_name)
    return f"it is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image"

"""Mapping of pixel values to 0..255, as the option `contrast` selects. Arrays are (H, W, C), without alpha."""

import numpy as np

STRETCH_PERCENTILES = (0.1, 99.9)  # They exclude dead and hot pixels.
MIN_CONTRAST_FRACTION = 1 / 16  # An image that spans less of its nominal range has low contrast.
UINT16_MAX = 65535


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range that contains the `STRETCH_PERCENTILES` of every channel of `values`.

    Masked and non-finite values are excluded. If the percentiles are equal, as for a small object on a uniform
    background, the range is from the minimum to the maximum.
    """
    channels = [np.ma.compressed(values[..., index]) for index in range(values.shape[2])]
    if values.dtype.kind == "f":
        channels = [channel[np.isfinite(channel)] for channel in channels]
    channels = [channel for channel in channels if channel.size]
    if not channels:
        return 0.0, 0.0
    percentiles = np.array([np.percentile(channel, STRETCH_PERCENTILES, method="nearest") for channel in channels])
    if percentiles.min() < percentiles.max():
        return float(percentiles.min()), float(percentiles.max())
    return min(float(channel.min()) for channel in channels), max(float(channel.max()) for channel in channels)


def stretch_contrast(values: np.ndarray) -> np.ndarray:
    """Map the value range of `values` linearly to float32 0..255, and clip the outliers. NaN and masked values give 0.

    The nominal range replaces the value range for a constant image, and for floats in 0..1 that span at least
    `MIN_CONTRAST_FRACTION`.
    """
    low, high = compute_value_range(values)
    has_unit_range = low >= 0 and high <= 1 and high - low >= MIN_CONTRAST_FRACTION
    if has_unit_range:
        low, high = 0, 1
    elif low == high:
        low = 0
        high = 1 if values.dtype.kind == "f" else UINT16_MAX
    pixels = np.empty(values.shape, np.float32)
    for index in range(values.shape[2]):  # One channel at a time, because `np.interp` allocates float64.
        pixels[..., index] = np.interp(np.ma.getdata(values)[..., index], (low, high), (0, 255))
    pixels[np.isnan(pixels) | np.ma.getmask(values)] = 0
    return pixels


def scale_nominal_range(values: np.ndarray) -> np.ndarray:
    """Return `values`, which are in 0..255 or are floats in 0..1, as float32 in 0..255. Raise ValueError otherwise."""
    minimum, maximum = values.min(), values.max()
    if not 0 <= minimum <= maximum <= 255:
        raise ValueError(f"its values range from {minimum:g} to {maximum:g}; expected 0..255, or floats in 0..1")
    has_unit_range = values.dtype.kind == "f" and maximum < 2
    if has_unit_range and maximum > 1.001:
        raise ValueError(f"its maximum is {maximum:g}, so its range is ambiguous; clip it to 0..1")
    scale = 255 if has_unit_range else 1
    return values.astype(np.float32) * scale


def _scale_full_range(values: np.ndarray) -> np.ndarray:
    """Map 0..65535 for integer `values`, or the nominal range for floats, to float32 0..255."""
    if values.dtype.kind == "f":
        return scale_nominal_range(values)
    if values.min() < 0 or values.max() > UINT16_MAX:
        raise ValueError(f"its values range from {values.min()} to {values.max()}; expected 0..{UINT16_MAX}")
    return values.astype(np.uint16) / np.float32(257)  # maps 65535 to 255


def apply_contrast(values: np.ndarray, contrast: str) -> np.ndarray:
    """Return `values` in 0..255: unchanged if they are uint8, and otherwise as float32.

    Raises:
        ValueError: `contrast` is "full", and `values` exceed the range that it maps.
    """
    if values.dtype == np.uint8:
        return values
    if contrast == "stretch":
        return stretch_contrast(values)
    try:
        return _scale_full_range(np.ma.getdata(values))
    except ValueError as error:
        raise ValueError(f"with --contrast=full, {error}. --contrast=stretch accepts any range") from None


def is_low_contrast(pixels: np.ndarray) -> bool:
    """Return whether `pixels` span less than `MIN_CONTRAST_FRACTION` of the 256 levels."""
    low, high = compute_value_range(pixels)
    return high - low < 256 * MIN_CONTRAST_FRACTION

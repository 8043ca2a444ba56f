"""The automatic hold-out, for datasets without an evaluation split.

An image's split depends on a hash of its source image, and not on its path or on other images. Copies of a file have
the same content, and augmented variants have the same source name, so they are in the same split.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..options import InputError
from .image_files import MAX_IMAGE_BYTES
from .images import compute_digest
from .progress import make_progress_bar
from .readers.file_index import get_basename, read_bytes
from .readers.records import ImageRecord, SplitRule
from .variant_names import get_source_names
from .workers import get_default_worker_count

TEST_FRACTION = 0.2
VAL_FRACTION = 0.1


class HoldOut(NamedTuple):
    """The two held-out sets of records. All other records are training images."""

    test: set[ImageRecord]
    val: set[ImageRecord]
    digests: set[int]  # of all images, if the hold-out depends on them


def _read_digest(record: ImageRecord) -> int | None:
    """Return the digest of the image of `record`, or None if it is unreadable. Validation reports that."""
    with suppress(InputError):
        if record.image_paths:
            return compute_digest(read_bytes(record.image_paths[0], MAX_IMAGE_BYTES))
    return None


def read_digests(records: Sequence[ImageRecord]) -> dict[ImageRecord, int]:
    """Return the digest of each readable image of `records`."""
    executor = ThreadPoolExecutor(get_default_worker_count())
    try:
        digests = make_progress_bar(executor.map(_read_digest, records), "Hashing images", len(records))
        return {record: digest for record, digest in zip(records, digests, strict=True) if digest is not None}
    finally:
        executor.shutdown(cancel_futures=True)


def _get_directory(record: ImageRecord) -> Path | None:
    return record.image_paths[0].parent if record.image_paths else None


def _group_records(
    records: Sequence[ImageRecord], digests: Mapping[ImageRecord, int], variant_sources: Mapping[ImageRecord, str]
) -> list[list[ImageRecord]]:
    """Return the connected groups of `records`: copies, the variants of one source name, and their original.

    Args:
        records: all images.
        digests: of the readable images.
        variant_sources: the source name of each variant. An original in its directory takes precedence over others.
    """
    parents: dict[Hashable, Hashable] = {}  # a disjoint-set forest of records, digests and names

    def find_root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parents[node]
        return node

    locations = {(_get_directory(record), get_basename(record.id)) for record in records}
    variant_locations = {(_get_directory(record), name) for record, name in variant_sources.items()}
    names_with_local_original = {name for _, name in locations & variant_locations}
    names_without_local_original = set(variant_sources.values()) - names_with_local_original
    for record in records:
        name = variant_sources.get(record, get_basename(record.id))
        keys: list[Hashable] = [digests[record]] if record in digests else []
        if (_get_directory(record), name) in variant_locations or name in names_without_local_original:
            keys.append(name)
        for key in keys:
            parents[find_root(key)] = find_root(record)
    groups = defaultdict(list)
    for record in records:
        groups[find_root(record)].append(record)
    return list(groups.values())


def _get_content_key(
    group: list[ImageRecord], digests: Mapping[ImageRecord, int], variant_sources: Mapping[ImageRecord, str]
) -> str:
    """Return the text whose hash determines the split of `group`. An added copy or variant leaves it unchanged."""
    source_names = {variant_sources[record] for record in group if record in variant_sources}
    originals = [record for record in group if not source_names or get_basename(record.id) in source_names]
    if not originals:
        return min(source_names)
    return min(str(digests.get(record, get_basename(record.id))) for record in originals)


def _hash_to_fraction(key: str) -> float:
    """Return a number in [0, 1] that depends only on `key`."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8]) / 2**64


def _select_records_below(hashes: Mapping[ImageRecord, float], threshold: float) -> set[ImageRecord]:
    """Return the keys of `hashes` whose value is below `threshold`, which is clamped to select some but not all."""
    if hashes:
        threshold = max(threshold, min(hashes.values()) + 1e-12)
        threshold = min(threshold, max(hashes.values()))
    return {record for record, value in hashes.items() if value < threshold}


def select_hold_out(records: Sequence[ImageRecord], rule: SplitRule) -> HoldOut:
    """Select about `TEST_FRACTION` and `VAL_FRACTION` of the source images in `records`, by `rule`."""
    digests = {} if rule.is_format_1 else read_digests(records)
    source_names = get_source_names(record.id for record in records)
    variant_sources = {
        record: source_names[record.id] for record in records if source_names[record.id] != get_basename(record.id)
    }
    groups = [[record] for record in records] if rule.is_format_1 else _group_records(records, digests, variant_sources)
    hashes = {}
    for group in groups:
        if rule == SplitRule.CONTENT:
            key = _get_content_key(group, digests, variant_sources)
        else:
            key = min(record.id for record in group)
        hashes.update(dict.fromkeys(group, _hash_to_fraction(key)))
    test = _select_records_below(hashes, TEST_FRACTION)
    trainval_hashes = {record: value for record, value in hashes.items() if record not in test}
    return HoldOut(test, _select_records_below(trainval_hashes, TEST_FRACTION + VAL_FRACTION), set(digests.values()))

import os
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

from frcnn.utils.feature_store import FeatureStore

ENTRY_BYTES = 1080  # an upper bound, with the header


def make_entry(value):
    return {"16": torch.full((500,), value, dtype=torch.float16)}


def list_entries(directory="cache"):
    return sorted(Path(directory).glob("*/*"))


def fill_store(keys, max_entry_count, directory="cache"):
    store = FeatureStore(Path(directory), max_entry_count * ENTRY_BYTES)
    for key in keys:
        if store.read_tensors(f"{key:04x}") is None:
            store.write_tensors(f"{key:04x}", make_entry(key))
    return store


@given(st.lists(st.lists(st.integers(0, 12), max_size=12), max_size=3), st.integers(0, 6))
def test_store_never_exceeds_its_limit_or_returns_another_entry(tmp_path_factory, runs, max_entry_count):
    directory = tmp_path_factory.mktemp("cache")
    for keys in runs:
        store = fill_store(keys, max_entry_count, directory)
        assert sum(path.stat().st_size for path in list_entries(directory)) <= max_entry_count * ENTRY_BYTES
        for key in keys:
            entry = store.read_tensors(f"{key:04x}")
            assert entry is None or torch.equal(entry["16"], make_entry(key)["16"])


def test_full_store_evicts_earlier_runs_but_not_the_current_one(caplog):
    fill_store([1, 2, 3], max_entry_count=3)
    for path in list_entries():
        os.utime(path, (0, 0))
    fill_store([2, 4, 5, 6, 7], max_entry_count=3)
    assert [path.stem for path in list_entries()] == ["0002", "0004", "0005"]
    assert caplog.text.count("has reached --feature_cache_gb") == 1


def test_truncated_entry_is_a_miss_and_is_rewritten():
    store = fill_store([1], max_entry_count=3)
    (path,) = list_entries()
    path.write_bytes(path.read_bytes()[:-1])
    assert store.read_tensors("0001") is None
    assert fill_store([1], max_entry_count=3).read_tensors("0001")["16"][0] == 1


def test_unwritable_directory_is_one_warning(caplog):
    Path("cache").touch()
    assert fill_store([1, 2], max_entry_count=3).read_tensors("0001") is None
    assert caplog.text.count("is not writable") == 1

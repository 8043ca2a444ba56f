"""The arena allocator."""

from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.backends.cpu import memory


@given(st.lists(st.tuples(st.integers(1024, 9000), st.booleans()), max_size=30))
def test_live_tensors_never_overlap(requests):
    live_views = {}
    for index, (element_count, is_kept) in enumerate(requests):
        tensor = memory.allocate_tensor(element_count).fill_(index)
        assert tensor.data_ptr() % memory.ALIGNMENT_BYTES == 0
        if is_kept:
            live_views[index] = tensor[1:]
    assert all((view == index).all() for index, view in live_views.items())


def test_freed_memory_is_reused():
    memory.release_arenas()
    freed_address = memory.allocate_tensor(5000).data_ptr()
    assert memory.allocate_tensor(6000).data_ptr() == freed_address


def test_tensors_outlive_full_and_released_arenas(monkeypatch):
    monkeypatch.setattr(memory, "ARENA_BYTES", 4096)
    memory.release_arenas()
    tensors = [memory.allocate_tensor(5000).fill_(index) for index in range(5)]
    memory.release_arenas()
    memory.allocate_tensor(5000).fill_(-1)
    assert [tensor.unique().item() for tensor in tensors] == [0, 1, 2, 3, 4]

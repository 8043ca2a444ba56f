"""The non-zip format of `torch.save`, read through `read_tensor_file`."""

import io
import os
import pickle
import pickletools
import tarfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import make_reference_state_dict, make_tiny_config, make_tiny_model

from frcnn import InputError
from frcnn.utils.checkpoint.loading import load_checkpoint
from frcnn.utils.checkpoint.pretrained import load_pretrained_backbone
from frcnn.utils.checkpoint.tensor_files import read_tensor_file


def serialize_legacy(content):
    """Return the five pickles and the storage data that `torch.save` writes in the non-zip format."""
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False)
    buffer.seek(0)
    offsets = [0, *(list(pickletools.genops(buffer))[-1][2] + 1 for _ in range(5))]
    return [buffer.getvalue()[start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)]


def write_sections(sections):
    path = Path("legacy.pth")
    path.write_bytes(b"".join(sections))
    return path


class PickledCall:
    """Pickles as `function(*arguments)`, followed by an optional state and optional list or dict items."""

    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce__(self):
        return self.reduce_value


def make_storage_id(element_count=6, view=None, storage_type=torch.FloatStorage):
    return ("storage", storage_type, "key", "cuda:0", element_count, view)


def make_tensor_call(offset=0, shape=(6,), strides=(1,), **storage_options):
    return PickledCall(torch._utils._rebuild_tensor, (make_storage_id(**storage_options), offset, shape, strides))


def serialize_with_storage(content, keys=("key",), stored_count=6):
    """Return the file sections for `content`, which has explicit persistent IDs. Its storage holds 0.0 to 5.0."""

    class StoragePickler(pickle.Pickler):
        def persistent_id(self, value):
            return value if type(value) is tuple and value[:1] in (("storage",), ("module",)) else None

    buffer = io.BytesIO()
    StoragePickler(buffer, protocol=2).dump(content)
    data = stored_count.to_bytes(8, "little") + np.arange(6, dtype="<f4").tobytes()
    return [*serialize_legacy({})[:3], buffer.getvalue(), pickle.dumps(list(keys), 2), data]


def test_legacy_format_preserves_tensors_and_plain_data():
    matrix = torch.randn(4, 6)
    tensors = {str(dtype): (matrix * 9).to(dtype) for dtype in (torch.half, torch.double, torch.int64, torch.bool)}
    tensors |= {"transposed": matrix.T, "slice": matrix[1:, 2::2], "scalar": matrix[2, 3], "empty": torch.ones(0, 3)}
    tensors |= {"parameter": torch.nn.Parameter(matrix), **{str(index): torch.randn(2) for index in range(300)}}
    values = [None, True, -1, 300, 70_000, 2**70, 0.1, "жук", (), (1,), (1, 2, 3, 4), [[]], {1: {}}, np.float32(0.5)]
    content = read_tensor_file(write_sections(serialize_legacy({"tensors": tensors, "values": values})))
    torch.testing.assert_close(content["tensors"], tensors, rtol=0, atol=0)
    assert content["values"] == values


@pytest.mark.parametrize("storage_module", [b"torch", b"torch.cuda"])
def test_legacy_reference_checkpoint_with_cuda_tensors_loads(storage_module):
    model = make_tiny_model(20)
    state_dict = OrderedDict(make_reference_state_dict(model))
    state_dict._metadata = OrderedDict({"": {"version": 1}})
    content = {"model": state_dict, "config": {"caffe_pretrain": False}, "other_info": {"best_map": np.float64(0.7)}}
    sections = serialize_legacy(content)
    for old, new in (
        (b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"),
        (b"numpy._core", b"numpy.core"),
        (b"ctorch\nFloatStorage", b"c" + storage_module + b"\nFloatStorage"),
    ):
        assert old in sections[3]
        sections[3] = sections[3].replace(old, new)
    path = write_sections(sections)
    torch.testing.assert_close(load_checkpoint(path).state_dict, dict(model.state_dict()), rtol=0, atol=0)
    assert read_tensor_file(path)["other_info"] == {"best_map": 0.7}


@pytest.mark.parametrize("option", ["pretrained_path", "caffe_pretrain_path"])
def test_legacy_vgg16_loads(option):
    model = make_tiny_model()
    state_dict = OrderedDict(
        (key.replace("extractor", "features").removeprefix("head."), torch.nn.Parameter(tensor))
        for key, tensor in make_reference_state_dict(model, True).items()
        if key.startswith(("extractor", "head.classifier"))
    )
    path = write_sections(serialize_legacy(state_dict))
    config = make_tiny_config("data", "run", **{"pretrained_path": None, option: path})
    checkpoint = load_pretrained_backbone(config, ("a",))
    assert torch.equal(checkpoint.state_dict["head.fc7.weight"], model.head.fc7.weight)


def test_legacy_encodings_of_early_torch_and_python_2_load():
    items = [
        ["view", make_tensor_call(1, (2,), (2,), view=("view key", 2, 4))],
        ["parameter", PickledCall(torch.nn.Parameter, (make_tensor_call(),), (True, False, None))],
        ["state", PickledCall(torch.FloatTensor, (), (make_storage_id(), 4, (2,), (1,)))],
        ["best_map", np.float64(0.7)],
    ]
    sections = serialize_with_storage(PickledCall(OrderedDict, (items,)))
    # Python 2 writes text and bytes as SHORT_BINSTRING.
    scalar_bytes = np.float64(0.7).tobytes()
    text = scalar_bytes.decode("latin-1").encode()
    for old, new in (
        (b"X\x04\0\0\0view", b"U\x04view"),
        (b"X" + len(text).to_bytes(4, "little") + text, b"U\x08" + scalar_bytes),
    ):
        assert old in sections[3]
        sections[3] = sections[3].replace(old, new)
    content = read_tensor_file(write_sections(sections))
    assert content.pop("best_map") == 0.7
    expected = {"view": [3, 5], "parameter": [0, 1, 2, 3, 4, 5], "state": [4, 5]}
    assert {key: tensor.tolist() for key, tensor in content.items()} == expected


MKDIR_CALL = PickledCall(os.mkdir, ("marker",))
MALICIOUS_PICKLES = {
    "reduce": pickle.dumps(MKDIR_CALL, 2),
    "nested": pickle.dumps({"model": [MKDIR_CALL]}, 2),
    "stack_global": pickle.dumps(MKDIR_CALL, 4),
    "inst": b"(U\x06markerios\nmkdir\n.",
    "eval": pickle.dumps(PickledCall(eval, ("__import__('os').mkdir('marker')",)), 2),
    "nested_load": pickle.dumps(PickledCall(torch.storage._load_from_bytes, (pickle.dumps(MKDIR_CALL, 2),)), 2),
}


@pytest.mark.parametrize("payload", MALICIOUS_PICKLES)
@pytest.mark.parametrize("section_index", range(5), ids=["magic", "version", "system", "content", "keys"])
def test_legacy_format_executes_no_code(section_index, payload):
    sections = serialize_legacy({"weight": torch.ones(2)})
    sections[section_index] = MALICIOUS_PICKLES[payload]
    with pytest.raises(InputError, match=r"^legacy.pth: .*never run"):
        read_tensor_file(write_sections(sections))
    assert not Path("marker").exists()


def test_legacy_format_does_not_unpickle_storage_data():
    payload = MALICIOUS_PICKLES["reduce"]
    sections = serialize_legacy({"bytes": torch.tensor(list(payload), dtype=torch.uint8)})
    assert bytes(read_tensor_file(write_sections([*sections, payload]))["bytes"].tolist()) == payload
    assert not Path("marker").exists()


INVALID_LEGACY_FILES = {
    "uninitialized storage": (make_tensor_call(), {"keys": ()}),
    "undeclared storage": (make_tensor_call(), {"keys": ("key", "other")}),
    "wrong element count": (make_tensor_call(), {"stored_count": 5}),
    "storage larger than the file": (make_tensor_call(element_count=2**40), {}),
    "negative element count": (make_tensor_call(element_count=-1), {}),
    "conflicting dtypes": ([make_tensor_call(), make_tensor_call(storage_type=torch.IntStorage)], {}),
    "shape out of bounds": (make_tensor_call(shape=(7,)), {}),
    "offset out of bounds": (make_tensor_call(offset=1), {}),
    "negative offset": (make_tensor_call(offset=-1, shape=(1,)), {}),
    "stride overflow": (make_tensor_call(shape=(5,), strides=(2**62,)), {}),
    "view out of bounds": (make_tensor_call(view=("view key", 2, 6)), {}),
    "item assignment to a tensor": (PickledCall(*make_tensor_call().reduce_value, None, None, iter([(0, 1)])), {}),
    "module source": ([make_tensor_call(), ("module", OrderedDict, "file.py", "source")], {}),
    "object scalar": ([make_tensor_call(), PickledCall(np.float64(0).__reduce__()[0], (np.dtype("O"), b"A" * 8))], {}),
}


@pytest.mark.parametrize("case", INVALID_LEGACY_FILES)
def test_invalid_legacy_file_raises(case):
    assert read_tensor_file(write_sections(serialize_with_storage({"value": make_tensor_call()})))["value"].sum() == 15
    value, options = INVALID_LEGACY_FILES[case]
    path = write_sections(serialize_with_storage({"value": value}, **options))
    with pytest.raises(InputError, match=r"^legacy.pth: .*not a checkpoint"):
        read_tensor_file(path)


def test_truncated_legacy_file_raises_at_every_length():
    data = b"".join(serialize_legacy({"weight": torch.ones(2)}))
    for length in range(len(data)):
        with pytest.raises(InputError, match=r"^legacy.pth: .*truncated"):
            read_tensor_file(write_sections([data[:length]]))


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_tar_checkpoint_raises_and_executes_no_code(tar_format):
    Path("storages").write_bytes(MALICIOUS_PICKLES["reduce"])
    with tarfile.open("old.pth", "w", format=tar_format) as archive:
        archive.add("storages")
    with pytest.raises(InputError, match=r"^old.pth: it is a tar archive"):
        read_tensor_file(Path("old.pth"))
    assert not Path("marker").exists()

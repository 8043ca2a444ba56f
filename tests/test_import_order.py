"""Imports run one way: train.py -> root modules -> utils -> data -> model -> config.py -> options.py."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT

LAYERS = ["options", "config", "model", "data", "utils", "root", "train"]
SOURCE_PATHS = sorted([*ROOT.glob("*.py"), *(path for name in LAYERS[2:5] for path in (ROOT / name).rglob("*.py"))])
OPTIMIZED_BACKENDS = ("frcnn.model.backends.cpu", "frcnn.model.backends.cuda")


def get_layer_index(module_name):
    top_level_name = module_name.split(".")[1]
    return LAYERS.index(top_level_name if top_level_name in LAYERS else "root")


def find_violations(module_name, source):
    """Return the names that `source`, the code of `module_name`, must not import, including inside functions."""
    imported_names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), module_name.rpartition(".")[0])
            imported_names += [f"{parent}.{alias.name}" for alias in node.names]
    own_names = [name for name in imported_names if name.startswith("frcnn.") and name != "frcnn.__version__"]
    violations = [name for name in own_names if get_layer_index(name) > get_layer_index(module_name)]
    if module_name.startswith("frcnn.model.") and not module_name.startswith(OPTIMIZED_BACKENDS):
        violations += [name for name in own_names if name.startswith(OPTIMIZED_BACKENDS)]
    return violations


def test_no_module_imports_a_higher_layer():
    module_names = {".".join(["frcnn", *path.relative_to(ROOT).with_suffix("").parts]): path for path in SOURCE_PATHS}
    assert "frcnn.model.faster_rcnn" in module_names
    violations = {name: find_violations(name, path.read_text("utf-8")) for name, path in module_names.items()}
    assert {name: imports for name, imports in violations.items() if imports} == {}


@pytest.mark.parametrize(
    ("module_name", "source"),
    [
        ("frcnn.data.images", "from ..utils.files import open_atomic"),
        ("frcnn.utils.files", "def load():\n    from .. import detector"),
        ("frcnn.config", "import frcnn.model.boxes"),
        ("frcnn.model.rpn", "from .backends.cpu import winograd"),
    ],
)
def test_a_violation_is_detected(module_name, source):
    assert len(find_violations(module_name, source)) == 1

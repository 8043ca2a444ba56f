import tomllib

import pytest
from jinja2 import UndefinedError
from support import ROOT

from frcnn.utils.reports.rendering import TEMPLATE_DIRECTORY, write_html


def test_package_data_includes_every_template():
    setuptools_config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    (pattern,) = setuptools_config["package-data"]["frcnn.utils.reports"]
    assert set(TEMPLATE_DIRECTORY.parent.glob(pattern)) == set(TEMPLATE_DIRECTORY.iterdir())


def test_undefined_variable_raises_and_writes_no_file(tmp_path):
    with pytest.raises(UndefinedError):
        write_html(tmp_path / "index.html", "evaluation.html")
    assert not list(tmp_path.iterdir())

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from frcnn.utils.tables import format_csv, format_latex, format_markdown

NAMES = st.text("ab1 =+-@,\"'\n\t|\\&%$#_{}[]*<>^~`", max_size=8)


@given(NAMES)
def test_csv_text_is_never_a_formula_and_numbers_are_unchanged(name):
    [[text, number, empty]] = csv.reader(io.StringIO(format_csv([[name, -0.5, None]])))
    assert text in (name, f"'{name}")
    assert not text.lstrip(" ").startswith(tuple("=+-@\t"))
    assert (number, empty) == ("-0.5", "")


@given(NAMES)
def test_a_name_adds_no_row_or_column(name):
    markdown_lines = format_markdown([["", name], [name, "1"]]).splitlines()
    assert [re.sub(r"\\.", "", line).count("|") for line in markdown_lines] == [3, 3, 3]
    latex_row = format_latex([[["", "x"]], [[name, name]]]).splitlines()[4].removesuffix(r" \\")
    assert re.findall(r"[&%$#_^~<>|]", re.sub(r"\\.", "", latex_row)) == ["&"]
    assert not latex_row.startswith(("[", "*"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [(r"\input{x}", r"\textbackslash{}input\{x\}"), ("a_b--c 5%", r"a\_b-{}-c 5\%"), ("0.8 ± 0.1", r"0.8 $\pm$ 0.1")],
)
def test_latex_escapes(name, expected):
    assert f"\n{expected} \\\\\n" in format_latex([[[name]]])

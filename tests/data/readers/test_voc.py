import numpy as np
import pytest
from dataset_support import VALID_XML, VALID_XML_BOXES, get_dataset_error, read_dataset
from hypothesis import given
from hypothesis import strategies as st
from support import make_voc_xml

from frcnn import InputError

COORDINATES = "<xmin>11</xmin><ymin>21</ymin><xmax>51</xmax><ymax>41</ymax>"
SIZE = "<size><width>96</width><height>64</height></size>"
DIFFICULT = "<difficult>0</difficult>"

EQUIVALENT_XML = {
    "reordered tags": VALID_XML.replace(COORDINATES, "<ymax>41</ymax><xmax>51</xmax><xmin>11</xmin><ymin>21</ymin>"),
    "part": VALID_XML.replace("<object>", "<object><part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"),
    "attributes": VALID_XML.replace(
        "<object>", "<object><attributes><attribute><name>x</name></attribute></attributes>"
    ),
    "xmlns": VALID_XML.replace("<annotation>", '<annotation xmlns="urn:example">'),
    "BOM": VALID_XML.encode("utf-8-sig"),
    "UTF-16": ('<?xml version="1.0" encoding="UTF-16"?>' + VALID_XML).encode("utf-16"),
    "GBK": ('<?xml version="1.0" encoding="GBK"?>' + VALID_XML.replace(SIZE, "<folder>图片</folder>")).encode("gbk"),
    "blank first line": '\r\n<?xml version="1.0"?>' + VALID_XML,
    "whitespace and comments": VALID_XML.replace(">11<", "><!-- x -->\n 11.0 <").replace(">car<", "> car\n<"),
    "no difficult": VALID_XML.replace(DIFFICULT, ""),
    "difficult is empty": VALID_XML.replace(DIFFICULT, "<difficult></difficult>"),
    "difficult is Unspecified": VALID_XML.replace(DIFFICULT, "<difficult>Unspecified</difficult>"),
    "difficult is false": VALID_XML.replace(DIFFICULT, "<difficult>false</difficult>"),
    "no size": VALID_XML.replace(SIZE, ""),
    "zero size": make_voc_xml(size=(0, 0)),
    "wrong filename": VALID_XML.replace(SIZE, f"<filename>other.png</filename>{SIZE}"),
}

INVALID_XML_BY_MESSAGE = {
    "object 1: xmin is greater than xmax": make_voc_xml([("car", (50, 1, 10, 9))]),
    "object 1: ymin is greater than ymax": make_voc_xml([("car", (1, 50, 10, 9))]),
    "object 1: <xmin> is 'nan'": make_voc_xml([("car", ("nan", 1, 10, 9))]),
    "object 1: <ymax> is ''": make_voc_xml([("car", (1, 1, 10, ""))]),
    "object 1: the class name is empty": make_voc_xml([(" ", (1, 1, 10, 9))]),
    "the XML is truncated": VALID_XML[:90],
    "the XML is truncated or malformed": VALID_XML.replace("car", "é").encode("latin-1"),
    "it is not VOC XML": "<annotations/>",
    "it exceeds the limit of 10,000 boxes": make_voc_xml([("car", (1, 1, 9, 9))] * 10_001),
}


@pytest.mark.parametrize("variant", EQUIVALENT_XML)
def test_xml_variants_give_the_same_annotation(variant):
    (annotation,) = read_dataset({"a.xml": EQUIVALENT_XML[variant], "a.jpg": None})
    assert annotation.boxes.tolist() == VALID_XML_BOXES
    assert annotation.class_names == ("car",)
    assert annotation.size == (96, 64)
    assert annotation.difficult.tolist() == [False]


def test_fractional_coordinates_and_difficult_flag_are_parsed():
    (annotation,) = read_dataset({"a.xml": make_voc_xml([("car", (11, 45.7, 51, 60), 1)]), "a.jpg": None})
    assert annotation.boxes[0].tolist() == pytest.approx([10, 44.7, 50, 59])
    assert annotation.difficult.tolist() == [True]


@pytest.mark.parametrize("message", INVALID_XML_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert f"a.xml: {message}" in get_dataset_error({"a.xml": INVALID_XML_BY_MESSAGE[message], "a.jpg": None})


def test_external_entities_are_not_resolved(tmp_path):
    external_path = tmp_path / "external.txt"
    external_path.write_text("external content")
    xml = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{external_path.as_uri()}">]>' + VALID_XML.replace("car", "&e;")
    assert "external content" not in get_dataset_error({"a.xml": xml, "a.jpg": None})


@given(offset=st.integers(0, len(VALID_XML)), inserted_bytes=st.binary(max_size=4), deleted_count=st.integers(0, 9))
def test_corrupt_xml_is_parsed_or_raises_input_error(offset, inserted_bytes, deleted_count):
    content = bytearray(VALID_XML.encode())
    content[offset : offset + deleted_count] = inserted_bytes
    try:
        (annotation,) = read_dataset({"a.xml": bytes(content), "a.jpg": None})
    except InputError as error:
        assert "a.xml" in str(error)
    else:
        assert np.isfinite(annotation.boxes).all()


def test_cvat_rotation_gives_the_enclosing_box():
    attribute = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
    (annotation,) = read_dataset({"a.xml": VALID_XML.replace("</object>", f"{attribute}</object>"), "a.jpg": None})
    half_width, half_height = 20 * 3**0.5 / 2 + 5, 10 + 10 * 3**0.5 / 2  # of the 40 x 20 box around (30, 30)
    expected = [30 - half_width, 30 - half_height, 30 + half_width, 30 + half_height]
    assert annotation.boxes[0].tolist() == pytest.approx(expected)


def test_unrelated_xml_is_ignored():
    (annotation,) = read_dataset({"a.xml": VALID_XML, "a.jpg": None, "project.xml": "<project/>"})
    assert annotation.id == "a"

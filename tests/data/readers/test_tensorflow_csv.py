import pytest
from dataset_support import VALID_XML_BOXES, get_dataset_error, read_dataset

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROW = "a.jpg,96,64,car,11,21,51,41\n"
EQUIVALENT_CSV = {
    "plain": HEADER + ROW,
    "Excel": f"sep=;\n{HEADER}{ROW};;;\n".replace(",", ";")
    .replace("11", "11,0")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "tabs": (HEADER + ROW).replace(",", "\t"),
    "title and blank rows": f"Annotations\n\n{HEADER}\n{ROW}",
    "pandas index": f",{HEADER}0,{ROW}",
    "other names and order": '"Label", "Image Name", X_Min, X_Max, Y_Min, Y_Max\n"car", "C:\\x\\a.jpg",11,51,21,41',
}
INVALID_CSV_BY_MESSAGE = {
    "line 3: xmin is greater than xmax": HEADER + ROW + ROW.replace("11", "61"),
    "line 2: ymax is ''": HEADER + ROW.replace(",41", ""),
    "line 2: xmax is '1,051'": HEADER + ROW.replace("51", '"1,051"'),
    "line 2: xmax is '1.051', which is ambiguous": (HEADER + ROW).replace(",", ";").replace("51", "1.051"),
    "line 2: it has 9 values": HEADER + ROW.replace("car", "car,red"),
    "line 2: it has no filename": HEADER + ROW.replace("a.jpg", ""),
    "line 2: its coordinates appear to be fractions": HEADER + "a.jpg,96,64,car,.1,.2,.5,.4",
    "the CSV header has 0 columns for 'class'": HEADER.replace("class", "kind") + ROW,
    "byte 0 is not UTF-8": (HEADER + ROW).encode("utf-16"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_CSV)
def test_variants_give_the_same_annotation(variant):
    files = {"labels.csv": EQUIVALENT_CSV[variant], "images/a.jpg": None, "results.csv": "epoch,loss\n1,2"}
    (annotation,) = read_dataset(files)
    assert annotation.boxes.tolist() == VALID_XML_BOXES
    assert annotation.class_names == ("car",)


def test_rows_are_grouped_by_image_and_an_empty_row_is_background():
    annotations = read_dataset({"x.csv": f"{HEADER}{ROW}b.jpg,96,64,,,,,\n{ROW}", "a.jpg": None, "b.jpg": None})
    assert [annotation.class_names for annotation in annotations] == [("car", "car"), ()]


@pytest.mark.parametrize("message", INVALID_CSV_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert f"x.csv: {message}" in get_dataset_error({"x.csv": INVALID_CSV_BY_MESSAGE[message], "a.jpg": None})


def test_file_with_a_score_column_is_read_only_by_option():
    files = {"x.csv": HEADER.replace("\n", ",score\n") + ROW.replace("\n", ",1\n"), "a.jpg": None}
    assert "x.csv: it appears to contain predictions" in get_dataset_error(files)
    (annotation,) = read_dataset({}, label_format="csv")
    assert annotation.boxes.tolist() == VALID_XML_BOXES

import pytest
from dataset_support import VALID_XML, YOLO_LINE, get_dataset_error, get_split_stems, make_xml_files, read_dataset

YOLO_FILES = {"classes.txt": "gear"} | {f"{index}.jpg": None for index in range(20)}
YOLO_FILES |= {f"{index}.txt": YOLO_LINE for index in range(20)}


def get_class_names(files, **options):
    return [name for annotation in read_dataset(files, **options) for name in annotation.class_names]


def test_format_that_annotates_the_most_images_is_selected_unless_the_option_names_another():
    assert get_class_names(YOLO_FILES | {"0.xml": VALID_XML, "1.xml": VALID_XML}) == ["gear"] * 20
    assert get_class_names({}, label_format="voc") == ["car"] * 2
    assert "no annotations. Expected: COCO JSON" in get_dataset_error({}, label_format="coco")


def test_few_images_in_another_format_are_named(caplog):
    assert get_class_names(YOLO_FILES | make_xml_files("old/a")) == ["gear"] * 20
    assert "1 have only VOC XML, such as dataset/old/a.png" in caplog.text


def test_many_images_in_another_format_are_ambiguous():
    message = get_dataset_error(YOLO_FILES | make_xml_files("old/a", "old/b", "old/c"))
    assert "--label_format=yolo or --label_format=voc" in message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"x.json": '{"images": ['} | dict.fromkeys(["b.jpg", "c.jpg"]), "x.json: the JSON is truncated"),
        (
            {name: content for name, content in YOLO_FILES.items() if name != "classes.txt"},
            "class-name file is missing",
        ),
    ],
)
def test_files_of_another_format_do_not_suppress_the_error_of_the_main_format(files, expected):
    assert expected in get_dataset_error(files | make_xml_files("a"))


CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": f"{CSV_HEADER}\nb.png,car,2,2,9,9", "test.csv": f"{CSV_HEADER}\na.png,car,2,2,9,9"},
        {"x.csv": f"{CSV_HEADER},split\nb.png,car,2,2,9,9,TRAIN\na.png,car,2,2,9,9,TEST"},
        {"x.csv": f"{CSV_HEADER}\nb.png,car,2,2,9,9\na.png,car,2,2,9,9", "train.txt": "b", "test.txt": "a"},
    ],
)
def test_tie_selects_a_format_with_splits_and_predictions_are_not_labels(tables):
    predictions = {"result.csv": f"{CSV_HEADER},confidence\nc.png,car,2,2,9,9,0.5", "c.png": None}
    assert get_split_stems(make_xml_files("a", "b") | tables | predictions) == (["b"], ["a"])

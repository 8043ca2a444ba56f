import re

from PIL import Image
from support import get_cli_error, make_random_image, make_voc_xml, run_cli, write_files


def run_check(capsys, *arguments, **options):
    """Run the `check` command and return its standard output."""
    run_cli("check", *arguments, out="checked", **options)
    return capsys.readouterr().out


def test_valid_dataset_gives_object_counts_and_contact_sheet(dataset_directory, capsys):
    output = run_check(capsys, voc_data_dir=dataset_directory)
    assert re.search(r"test +trainval\nblue +2 +3\nred +1 +2\n", output)
    assert "No errors in 9 images, and no warning" in output
    with Image.open("checked/contact_sheet.jpg") as sheet:
        assert sheet.size == (4 * 420, 3 * 420)


def test_default_directory_is_numbered_and_a_foreign_sheet_is_not_overwritten(dataset_directory, capsys):
    write_files("checked", {"contact_sheet.jpg": "foreign"})
    assert "would overwrite" in get_cli_error("check", voc_data_dir=dataset_directory, out="checked")
    run_cli("check", voc_data_dir=dataset_directory)
    assert re.search(r"Samples: checked-2.contact_sheet\.jpg", capsys.readouterr().out)


def test_dataset_with_only_test_split_supports_only_evaluation(capsys):
    write_files("dataset", {"ImageSets/Main/test.txt": "a", "ImageSets/Main/car_test.txt": "a 1"})
    write_files("dataset", {"Annotations/a.xml": make_voc_xml(), "JPEGImages/a.jpg": None})
    assert "supports only evaluation" in run_check(capsys, voc_data_dir="dataset")
    assert "has no training split" in get_cli_error("train", voc_data_dir="dataset")


def test_all_errors_are_reported_with_file_and_object():
    invalid_xml = make_voc_xml([("car", (9, 1, 2, 9)), ("car", (1, 1, 9, 9)), ("car", (1, "x", 9, 9))])
    write_files("dataset", {"a.xml": invalid_xml, "a.jpg": None})
    write_files("dataset", {"b.xml": make_voc_xml(), "b.jpg": b"\xff\xd8\xff"})
    write_files("dataset", {"c.xml": make_voc_xml(), "c.jpg": None})
    message = get_cli_error("check", voc_data_dir="dataset")
    for fragment in ("3 errors", "a.xml: object 1", "a.xml: object 3", "b.jpg"):
        assert fragment in message


def test_suggested_options_improve_anchor_matching_for_small_boxes(capsys):
    objects = [("ant", (50 * index, 100, 51 * index + 12, 112 + 2 * index)) for index in range(1, 12)]
    write_files("dataset", {"a.xml": make_voc_xml(objects, (640, 480)), "a.jpg": make_random_image(640, 480)})
    output = run_check(capsys, voc_data_dir="dataset")
    assert "match 0.0%" in output
    suggested_options = re.findall(r"--\w+=\S+", output)
    output = run_check(capsys, *suggested_options, voc_data_dir="dataset")
    assert float(re.search(r"anchors match ([\d.]+)%", output)[1]) > 70
    assert "would drop 0.0%" in output


def test_recipe_sets_sizes_and_anchors_unless_options_override_them(dataset_directory, capsys):
    paper_options = {"min_size": 600, "anchor_scales": "8,16,32", "min_proposal_size": 16, "edge_anchors": False}
    modern_options = {"min_size": 480, "anchor_scales": "2,4,8,16,32", "min_proposal_size": 4, "edge_anchors": True}
    paper_output = run_check(capsys, voc_data_dir=dataset_directory)
    recipe_line, modern_output = run_check(capsys, voc_data_dir=dataset_directory, recipe="modern").split("\n", 1)
    assert recipe_line.startswith("For 6 images, --recipe=modern sets --anchor_scales=2,4,8,16,32")
    assert modern_output != paper_output
    assert run_check(capsys, voc_data_dir=dataset_directory, **modern_options) == modern_output
    assert run_check(capsys, voc_data_dir=dataset_directory, recipe="modern", **paper_options) == paper_output


def test_boundary_anchors_of_modern_recipe_match_image_sized_object(capsys):
    xml = make_voc_xml([("car", (4, 4, 97, 97))], (100, 100))
    write_files("dataset", {"a.xml": xml, "a.jpg": make_random_image(100, 100)})
    assert "The anchors match 100.0%" in run_check(capsys, voc_data_dir="dataset", recipe="modern")

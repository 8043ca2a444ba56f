from dataset_support import YOLO_LINE, get_image_stems, load_splits


def test_dot_paths_are_relative_to_the_list_file():
    files = {"data.yaml": "train: first/list.txt\nval: second/list.txt\nnames: [car]", "x.jpg": None}
    for directory in ("first", "second"):
        files |= {f"{directory}/x.jpg": None, f"{directory}/x.txt": YOLO_LINE, f"{directory}/list.txt": "./x.jpg"}
    data = load_splits(files)
    splits = data.train, data.evaluation_splits["test"]
    assert [split.annotations[0].image_path.parent.name for split in splits] == ["first", "second"]


def test_images_outside_the_yaml_splits_are_named_and_selectable(caplog):
    files = {"data.yaml": "train: images/train\nval: images/val\nnames: [car]"}
    for directory, stem in (("train", "a"), ("val", "b"), ("extra", "c")):
        files |= {f"images/{directory}/{stem}.jpg": None, f"labels/{directory}/{stem}.txt": YOLO_LINE}
    assert get_image_stems(load_splits(files).train) == ["a"]
    assert "1 annotated image(s) are in no split, such as dataset/images/extra/c.jpg" in caplog.text
    assert get_image_stems(load_splits({}, train_split="train+unlisted").train) == ["a", "c"]

from dataset_support import VALID_XML, get_dataset_error, read_dataset


def test_images_match_annotations_for_all_suffixes_and_unusual_stems():
    suffix_by_stem = {"a": "png", "b": "JPG", "c": "jpeg", "d": "bmp", "e": "webp", "f": "tif"}
    suffix_by_stem |= dict.fromkeys(["g.1.v2", "h i", "Segmentation1", "кот"], "jpg")
    files = {f"{stem}.{suffix}": None for stem, suffix in suffix_by_stem.items()}
    files |= {f"{stem}.xml": VALID_XML for stem in suffix_by_stem}
    assert {annotation.id for annotation in read_dataset(files)} == set(suffix_by_stem)


def test_file_names_match_across_unicode_normal_forms():
    (annotation,) = read_dataset({"e\u0301.jpg": None, "\u00e9.xml": VALID_XML})
    assert annotation.id == "\u00e9"


def test_hidden_and_metadata_files_are_ignored():
    ignored_files = dict.fromkeys(["._a.png", "._a.xml", ".DS_Store", "__MACOSX/a.xml"], "invalid")
    (annotation,) = read_dataset({"a.png": None, "a.xml": VALID_XML} | ignored_files)
    assert annotation.id == "a"


def test_oversized_text_file_is_rejected():
    message = get_dataset_error({"a.xml": b" " * (33 * 2**20), "a.jpg": None})
    assert "a.xml: it is larger than the limit of 32 MiB" in message


def test_unsupported_image_is_an_error_only_if_it_is_the_annotated_one():
    (annotation,) = read_dataset({"a.xml": VALID_XML, "a.jpg": None, "a.dng": "raw", "b.heic": "unannotated"})
    assert annotation.image_path.name == "a.jpg"
    assert "b.heic: its format, HEIC, is not supported" in get_dataset_error({"b.xml": VALID_XML})

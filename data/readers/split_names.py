"""The split that the name of a file or directory denotes."""

import re
from collections.abc import Container
from functools import lru_cache
from itertools import pairwise

_STANDARD_NAME_PATTERN = re.compile(
    r"(?:obj_|images_|labels_)?"
    r"(trainval|train|val|test)(?:ing|id|idation)?\d*"
    r"(?:[_-](?:images|labels|annotations|data|set))?"
)
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # It also separates the words of camelCase.
_WORD_SUFFIX = r"(?:(?:data)?set|data|images?|imgs?|labels?|annotations?|split|list|dev)?"
# A word of the second pattern counts only in a name without one of the first.
_SPLIT_WORD_PATTERNS = (
    re.compile(
        r"(?:my|mini|coco|voc|instances|annotations)?(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?)|(?P<test>test(?:ing|s)?)"
        rf"|(?P<val>val|valid(?:ation|ate)?)){_WORD_SUFFIX}"
    ),
    re.compile(rf"(?:(?P<test>h[eo]ldout|unseen)|(?P<val>eval(?:uation)?|dev)){_WORD_SUFFIX}"),
)


def parse_split_name(name: str) -> str | None:
    """Map a standard `name` such as "Train", "valid", "val2017" or "test_images" to trainval, train, val or test.

    Such a directory is not part of an image's id, so a change to this rule stops existing runs from resuming.
    """
    match = _STANDARD_NAME_PATTERN.fullmatch(name.lower())
    return match[1] if match else None


def split_words(name: str) -> list[str]:
    """Return the lowercase Latin words in `name`."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


@lru_cache(maxsize=4096)
def find_split_word(name: str) -> str | None:
    """Return the split that a word anywhere in `name` denotes, as in "parts_val_v2" or "testSet", or None.

    Of several such words, one at the end counts, as in "train_signals_val", or else the first. "train_val" is trainval.
    """
    words = split_words(re.sub(r"(h[eo]ld)[ _-]out", r"\1out", name, flags=re.IGNORECASE))
    for pattern in _SPLIT_WORD_PATTERNS:
        splits = [match.lastgroup if match else None for match in map(pattern.fullmatch, words)]
        if ("train", "val") in pairwise(splits):
            return "trainval"
        if any(splits):
            return splits[-1] or next(filter(None, splits))
    return parse_split_name(name)


def find_path_split_word(file: str) -> str | None:
    """Return the split of the outermost directory of the POSIX path `file` whose name has a split word, or None."""
    return next(filter(None, map(find_split_word, file.split("/")[:-1])), None)


def is_per_class_split(name: str, split_names: Container[str]) -> bool:
    """Return whether `name` is a per-class list of VOC, such as `cat_train`, which repeats one of `split_names`."""
    return "_" in name and name.rpartition("_")[2] in split_names

"""Which split a name speaks of, and which one to read."""

import re
from collections.abc import Collection
from pathlib import PurePath

from ..errors import InputError, printable

SPELLINGS = {
    "train": "train|training|trainval",
    "validation": "validation|valid|val|minival|dev",
    "test": "test|testing|testdev|testmini|holdout|heldout",
    "eval": "eval|evaluation",
}
WHOLE_NAMES = {
    split: re.compile(rf"(?:{spellings})[-_ ]?(?:\d+|set|data|split|images?|imgs)?", re.IGNORECASE)
    for split, spellings in SPELLINGS.items()
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_named(name: str) -> str | None:
    """For names such as "Training", "val2017" and "test_images", but not "test tube"."""
    return next((split for split, pattern in WHOLE_NAMES.items() if pattern.fullmatch(name.strip())), None)


def split_of(file: PurePath, wanted: str | None, by_name: bool) -> str | None:
    """The file's own name says most (llava_train.json, train-00000-of-00002.parquet), and then its folders."""
    words = [file.stem, *re.split(r"[-_. ]", file.stem), *WORD.findall(file.stem)] if by_name else []
    names = [*words, *file.parent.parts]
    if wanted in names and (wanted not in SPELLINGS or wanted == next(filter(None, map(split_named, names)))):
        return wanted
    return next(filter(None, map(split_named, names)), None)


def is_split(name: str, wanted: str) -> bool:
    """So val finds validation, but val2017 does not find val2014."""
    return name == wanted or (wanted.isalpha() and split_named(name) == (split_named(wanted) or wanted))


def choose_split(splits: Collection[str], wanted: str | None, name: object) -> str:
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    wanted = wanted or "train"
    found = [wanted] if wanted in splits else [split for split in splits if is_split(split, wanted)]
    if len(found) != 1:
        raise no_such_split(splits, wanted, name)
    return found[0]


def no_such_split(splits: Collection[str], wanted: str, name: object) -> InputError:
    return InputError(printable(f"{name} has no split {wanted!r}. Set `split` to one of: {', '.join(splits)}."))

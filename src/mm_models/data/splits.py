"""Which split a name speaks of, which one to read, and which rows to hold out."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from random import Random
from typing import TypeAlias

from ..errors import InputError, printable
from .options import Reading, folded, logger
from .values import BadRow, Record, is_blank

Splits: TypeAlias = dict[str, Callable[[], Iterable[Record | BadRow]]]  # how to read each, as often as needed
Subjects: TypeAlias = Sequence[Collection[Hashable]]  # for each row, its pictures, its prompt or both

HELD_OUT_SPLITS = ("test", "validation", "eval")  # in the order in which evaluation looks for them
OTHER_SPLIT_COLUMNS = ("subset", "set", "partition")  # they count where they say "train", "test" or the like
MAX_HELD_OUT = 100  # rows, by default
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


@lru_cache(256)
def kind_of(name: str) -> str | None:
    """Of a name that is known to be a split's, so that one word of it is enough, as in "test_unseen"."""
    return split_of(PurePath(name), None, by_name=True)


def is_split(name: str, wanted: str) -> bool:
    """So val finds validation, but val2017 does not find val2014."""
    return name == wanted or (wanted.isalpha() and split_named(name) == (split_named(wanted) or wanted))


def choose_split(splits: Collection[str], reading: Reading, source: object) -> str:
    """Of a source's files, sheets or parts. The rows of a lone one may still name their own splits."""
    if len(splits) == 1:
        return next(iter(splits))
    order = [reading.split] if reading.split else [*HELD_OUT_SPLITS, "train"] if reading.evaluating else ["train"]
    for wanted in order:
        found = [wanted] if wanted in splits else [split for split in splits if is_split(split, wanted)]
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise no_such_split(splits, wanted, source)


def rows_of_split(splits: Splits, reading: Reading, source: object) -> Iterator[Record | BadRow]:
    """The rows of the chosen file, sheet or part, but for those that a `split` column puts elsewhere."""
    own = choose_split(splits, reading, source)
    wanted = reading.split
    if wanted == own and not split_named(own):  # such as the sheet "June", or "test[:100]"
        yield from splits[own]()
        return
    if wanted is None and reading.evaluating:
        marked = {kind_of(split_cell(record, reading) or own) for record in splits[own]()}
        wanted = next((split for split in HELD_OUT_SPLITS if split in marked), None)
        reading.tell(f"Reading the split {wanted!r} of {source}." if wanted else f"{source} has no test split.")
    is_training = wanted is None and reading.answers != "ignored"
    left_out: dict[str, int] = {}
    found = False
    for record in splits[own]():
        cell = split_cell(record, reading)
        if wanted and isinstance(record, Record):
            name = cell or own
            is_kept = (
                is_split(name, wanted)
                or kind_of(name) == wanted
                or (wanted == "train" and not cell and not kind_of(own))
            )
        else:
            name = cell or ""
            is_kept = not (is_training and kind_of(name) in HELD_OUT_SPLITS)
        if is_kept:
            found = True
            yield record
        else:
            left_out[name] = left_out.get(name, 0) + 1
    if left_out and not found:
        raise no_such_split(left_out, wanted or "train", source)
    if left_out:
        counts = ", ".join(f"{count} of {name!r}" for name, count in left_out.items())
        reading.tell(f"Rows of {source} that belong to another split: {counts}.")


def split_cell(record: Record | BadRow, reading: Reading) -> str | None:
    for column, value in record.cells.items() if isinstance(record, Record) else ():
        name = folded(column)
        is_named = name == "split" or (name in OTHER_SPLIT_COLUMNS and split_named(str(value)))
        if is_named and not is_blank(value) and name not in reading.unread:
            return str(value).strip()
    return None


def no_such_split(splits: Collection[str], wanted: str, name: object) -> InputError:
    return InputError(printable(f"{name} has no split {wanted!r}. Set `split` to one of: {', '.join(splits)}."))


def split_rows(
    rows: Subjects, given: Subjects | None = None, *, count: int | None = None, seed: int = 0
) -> tuple[list[int], list[int]]:
    """The indices of the rows to train on, and of those to score: of the `given` rows, or else held out of `rows`."""
    if given is not None:
        return list(range(len(rows))), unseen_rows(given, rows)
    held_out = hold_out(rows, count, seed)
    return sorted(set(range(len(rows))).difference(held_out)), held_out


def hold_out(rows: Subjects, count: int | None, seed: int) -> list[int]:
    """The indices of up to `count` rows, by default a tenth, that share no picture with the others."""
    wanted = min(len(rows) // 10, MAX_HELD_OUT) if count is None else count
    if wanted >= len(rows):
        raise InputError(f"Holding out {wanted} of {len(rows)} rows leaves none to train on.")
    if not wanted:
        return []
    groups = linked_rows(rows)
    chosen: list[int] = []
    for group in Random(seed).sample(groups, min(wanted, len(groups))):
        if len(chosen) + len(group) <= wanted:
            chosen += group
    chosen = chosen or min(groups, key=len)
    if len(chosen) > max(wanted, len(rows) // 2):
        cause = "All rows share their pictures or prompts, so none can be held out."
        if count:
            raise InputError(f"{cause} Add other rows, or pass held_out=0.")
        logger.warning(cause)
        return []
    return sorted(chosen)


def linked_rows(rows: Subjects) -> list[list[int]]:
    """Rows are in one group if a chain of shared pictures joins them."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_rows: dict[Hashable, int] = {}
    for index, subjects in enumerate(rows):
        for subject in subjects:
            parents[root(index)] = root(first_rows.setdefault(subject, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(rows)):
        groups.setdefault(root(index), []).append(index)
    return list(groups.values())


def unseen_rows(held_out: Subjects, trained: Subjects) -> list[int]:
    """The indices of the user's own held-out rows that share no picture with the trained ones."""
    seen = {subject for subjects in trained for subject in subjects}
    unseen = [index for index, subjects in enumerate(held_out) if seen.isdisjoint(subjects)]
    cause = "held-out rows have a picture or a prompt that is trained on"
    if not unseen:
        raise InputError(f"All {cause}. Give `eval_data` or `eval_split` other rows, or leave it out.")
    if len(unseen) < len(held_out):
        logger.warning(f"{len(held_out) - len(unseen)} {cause}, and are not scored.")
    return unseen

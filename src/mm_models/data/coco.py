"""COCO's annotation files: a row for each caption, or for the boxes of each category in each picture."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from .options import Reading
from .records import BadRow, Record


def is_coco(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("annotations"), list):
        return False
    images = document.get("images")
    return isinstance(images, list) and all(isinstance(image, dict) and "id" in image for image in images)


def read_coco(document: dict[str, Any], path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    try:
        yield from coco_rows(document, path, reading)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks the key or id {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {path} as COCO annotations: {cause}") from error


def coco_rows(document: dict[str, Any], path: Path, reading: Reading) -> Iterator[Record]:
    images = {image["id"]: image for image in document["images"]}
    labels = {category["id"]: category["name"] for category in document.get("categories") or []}
    folder = picture_folder(path, next((image["file_name"] for image in images.values()), ""))
    groups: dict[tuple[Any, Any], list[dict[str, Any]]] = {}
    for number, annotation in enumerate(document["annotations"], 1):
        if "caption" in annotation:
            cells = {"image": images[annotation["image_id"]]["file_name"], "text": annotation["caption"].strip()}
            yield Record(f"{path}, annotation {number}", cells, folder)
        else:
            groups.setdefault((annotation["image_id"], annotation["category_id"]), []).append(annotation)
    crowds = 0
    for (image_id, category_id), annotations in groups.items():
        # A crowd is one box around many objects, so any answer would miss most of them.
        if any(str(annotation.get("iscrowd")) in ("1", "True") for annotation in annotations):
            crowds += 1
            continue
        image, label = images[image_id], labels[category_id]
        boxes = [corners(*map(float, annotation["bbox"])) for annotation in annotations]
        frame = (float(image["width"]), float(image["height"])) if "width" in image else None
        cells = {"image": image["file_name"], "label": label, "boxes": boxes}
        yield Record(f"{path}, image {image_id}, category {label!r}", cells, folder, frame)
    if crowds:
        reading.tell(f"Left out {crowds} row(s) of {path} whose objects are marked as a crowd.")


def corners(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top + height]


def picture_folder(path: Path, first_name: str) -> Path:
    """annotations/captions_val2017.json describes val2017/, and other tools write the file beside the pictures."""
    split = path.stem.rpartition("_")[2]
    homes = (
        [path.parent, path.absolute().parent.parent] if path.absolute().parent.name == "annotations" else [path.parent]
    )
    candidates = (home / below for home in homes for below in ("", split, f"images/{split}", "images", "data"))
    return next((folder for folder in candidates if (folder / first_name).is_file()), path.parent)

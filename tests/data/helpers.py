"""Rows of every form, and what the processor should be given for them."""

import csv
import io
import json

import datasets
import numpy as np
from PIL import Image

from mm_models.data.load import load_conversations
from mm_models.processing.images import read_picture
from mm_models.processing.messages import read_conversation

# A picture is told by its size.
PEAR, PLUM = (40, 20), (10, 30)


def save_picture(path, size, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path, **options)
    return path


def load(source, task=None, **options):
    """For rows of every form."""
    return load_conversations(source, task, point_unit="pixels", **options)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_rows(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".jsonl":
        return write(path, "".join(json.dumps(row) + "\n" for row in rows))
    if path.suffix == ".json":
        return write(path, json.dumps(rows, indent=2))
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(str(path))
        return path
    text = io.StringIO()
    writer = csv.DictWriter(text, names, delimiter="\t" if path.suffix == ".tsv" else ",")
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return write(path, text.getvalue())


def seen(rows):
    """What the processor is given: for each message, its role and then its texts and its pictures' sizes."""
    return [
        [
            (message.role, *(p if isinstance(p, str) else read_picture(p.source).size for p in message.parts))
            for message in read_conversation(row["messages"])
        ]
        for row in rows
    ]


def answers(rows):
    return [conversation[-1][1] for conversation in seen(rows)]


def chat(*contents, **columns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": c} for i, c in enumerate(contents)], **columns}


def sharegpt(*values, **columns):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": v} for i, v in enumerate(values)], **columns}


def text(words):
    return {"type": "text", "text": words}


def qa(**changes):
    return {"image": "pear.jpg", "question": "What?", "answer": "A pear."} | changes


def pointing(points):
    return {"image": "pear.jpg", "label": "pips", "points": points}


ASKED = [("user", PEAR, "What?"), ("assistant", "A pear.")]
CAPTIONED = [("user", PEAR, "Describe this image."), ("assistant", "A pear.")]
FORMS = {
    "markers": (chat("<image>What?", "A pear.", images=["pear.jpg"]), ASKED),
    "typed parts": (chat([{"type": "image"}, text("What?")], [text("A pear.")], images=["pear.jpg"]), ASKED),
    "picture in its part": (chat([{"type": "image", "path": "pear.jpg"}, text("What?")], [text("A pear.")]), ASKED),
    "text only": (
        chat("Hi", " Hello\n", "Bye", "Bye"),
        [("user", "Hi"), ("assistant", " Hello\n"), ("user", "Bye"), ("assistant", "Bye")],
    ),
    "marker as text": (chat([text("<image>?")], [text("A tag.")]), [("user", "<image>?"), ("assistant", "A tag.")]),
    "picture answer": (
        chat("Draw", "Here:<image>", images=["pear.jpg"]),
        [("user", "Draw"), ("assistant", "Here:", PEAR)],
    ),
    "llava": (sharegpt("<image>\nWhat?", "A pear.", image="pear.jpg", id="7", source="coco"), ASKED),
    "sharegpt": (
        sharegpt("<image> or <image>?", "Both.", images=["pear.jpg", "pics/plum.png"], system="Be brief."),
        [("system", "Be brief."), ("user", PEAR, " or ", PLUM, "?"), ("assistant", "Both.")],
    ),
    "question": (qa(), ASKED),
    "caption": ({"image": "pear.jpg", "text": "A pear."}, CAPTIONED),
    "editing": (
        {"source": "pear.jpg", "instruction": "Make it a plum", "target": "pics/plum.png"},
        [("user", PEAR, "Make it a plum"), ("assistant", PLUM)],
    ),
    "pointing": (
        pointing([[30, 5], [10, 15]]),
        [
            ("user", PEAR, "Point to pips"),
            ("assistant", '<points x1="25.0" y1="75.0" x2="75.0" y2="25.0" alt="pips">pips</points>'),
        ],
    ),
    "nothing to point at": (pointing([]), [("user", PEAR, "Point to pips"), ("assistant", "There are none.")]),
}
ROWS, EXPECTED = (list(column) for column in zip(*FORMS.values(), strict=True))


def labelled(folder, labels=(1, 0)):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["plum", "pear"])})
    images = [{"bytes": (folder / name).read_bytes(), "path": "x"} for name in ("pear.jpg", "pics/plum.png")]
    return datasets.Dataset.from_dict({"image": images, "label": list(labels)}, features)

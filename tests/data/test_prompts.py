import json
import tracemalloc
from pathlib import Path

import pytest

from mm_models.data.rows import read_prompts
from tests.data.helpers import (
    ASKED,
    CAPTIONED,
    EXPECTED,
    FORMS,
    PEAR,
    ROWS,
    chat,
    labelled,
    qa,
    seen,
    write,
    write_rows,
)


def prompts(source, *arguments, **options):
    rows = read_prompts(source, *arguments, **options)
    return [row.error or seen([{"messages": row.messages}])[0] for row in rows]


def test_every_form_gives_its_prompt_and_its_columns(folder):
    file = write_rows(folder / "rows.jsonl", ROWS)
    assert prompts(file, task="caption") == [conversation[:-1] for conversation in EXPECTED]
    assert [(row.number, row.columns) for row in read_prompts(file, task="caption")] == list(enumerate(ROWS, 1))


@pytest.mark.parametrize("options", [{"choices": ["pear", "fig"]}, {"A": "pear", "B": "fig"}])
def test_a_given_prompt_is_asked_with_the_rows_options(folder, options):
    row = {"image": folder / "pear.jpg", **options}
    asked = [[("user", PEAR, "Which?\nA. pear\nB. fig\nAnswer with the option's letter.")]]
    assert prompts([row], "Which?") == asked

    # They may as well belong only to the question that is replaced.
    row["question"] = "What is it not?"
    assert 'columns={"question": None}' in prompts([row], "Which?")[0]
    assert prompts([row], "Which?", columns={"question": None}) == asked
    assert prompts([row], "Which?", columns=dict.fromkeys(options)) == [[("user", PEAR, "Which?")]]


def test_answers_are_neither_needed_nor_checked(folder):
    rows = [qa(answer=None), qa(answer=["a", "b"]), chat("<image>What?", "", images=["pear.jpg"], label=False)]
    assert prompts(write_rows(folder / "rows.jsonl", rows)) == [ASKED[:1]] * 3
    assert prompts(write(folder / "rows.csv", "image,label\npear.jpg,7")) == [CAPTIONED[:1]]
    assert prompts(write(folder / "rows.csv", "image,text\ngone.jpg,A fig"), task="draw") == [[("user", "A fig")]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", b"image,question\npear.jpg,What, then?\ngone.jpg,What?\npear.jpg,What?\n"),
        ("rows.jsonl", b'{"image": \n' + b"\n".join(json.dumps(row).encode() for row in (qa(image="gone.jpg"), qa()))),
        ("rows.json", json.dumps([3, qa(image="gone.jpg"), qa()]).encode()),
    ],
)
def test_a_bad_row_does_not_stop_the_stream(folder, name, content):
    (folder / name).write_bytes(content)
    broken, missing, good = prompts(folder / name)
    assert isinstance(broken, str) and "gone.jpg: there is no such file" in missing and good == ASKED[:1]


def test_a_plain_folder_of_pictures(folder, caplog):
    write(folder / "broken.png", "text")
    write(folder / "raw.dng", "raw")
    write(folder / "letter.docx", "PK")
    write(folder / "pear.txt", "An earlier answer.")
    output = write_rows(folder / "answers.jsonl", [qa()])
    rows = list(read_prompts(folder, "What?", ignore=[output]))
    assert [Path(row.columns["image"]).as_posix() for row in rows] == [
        "broken.png",
        "pear.jpg",
        "pics/plum.png",
        "raw.dng",
    ]
    assert "not a picture" in rows[0].error and "raw.dng: it is not a picture in a known format" in rows[3].error
    assert "no pictures: letter.docx" in caplog.text
    assert seen([{"messages": rows[1].messages}]) == [ASKED[:1]]
    assert not any(row.error for row in read_prompts(folder, ignore=[output], check_pictures=False))
    assert prompts(folder / "pear.jpg") == [CAPTIONED[:1]]


def test_a_text_file_of_prompts(folder):
    file = write(folder / "prompts.txt", '\ufeffa pear, "ripe"\r\n\r\n<image> 007\nphoto.png\n')
    assert prompts(file) == [[("user", line)] for line in ('a pear, "ripe"', "<image> 007", "photo.png")]
    assert all("no picture" in error for error in prompts(file, "What?"))


def test_a_given_prompt_replaces_the_rows_own(folder):
    rows = [qa(question="Who?"), FORMS["picture in its part"][0], {"image": "pear.jpg"}]
    assert prompts(write_rows(folder / "rows.jsonl", rows), "What?") == [ASKED[:1]] * 3


@pytest.mark.parametrize("column", ["text", "questions", "user_prompt", "Frage"])
def test_the_default_prompt_is_never_asked_beside_a_question(folder, column):
    question = "What?" if column == "Frage" else "Name it"
    file = write_rows(folder / "rows.jsonl", [{"image": "pear.jpg", column: question, "question_id": 7}])
    with pytest.raises(ValueError, match=f'columns={{"question": "{column}"}}.*`prompt`'):
        prompts(file)
    assert prompts(file, columns={"question": column}) == [[("user", PEAR, question)]]
    assert prompts(file, "What?") == [ASKED[:1]]
    assert prompts(file, columns={column: None}) == [CAPTIONED[:1]]


def test_embedded_pictures_stay_out_of_the_columns(folder):
    first = next(read_prompts(labelled(folder)))
    assert first.columns == {"image": {"bytes": None, "path": "x"}, "label": "pear"}
    assert first.images == [(folder / "pear.jpg").read_bytes()]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_memory_does_not_grow_with_the_rows(folder, monkeypatch, suffix):
    monkeypatch.setattr("mm_models.data.json_files.CHUNK", 2**12)
    peaks = []
    for count in (300, 1200):
        file = write_rows(folder / f"rows.{suffix}", [{"prompt": f"{number} " * 200} for number in range(count)])
        tracemalloc.start()
        assert sum(1 for _ in read_prompts(file)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.6 * peaks[0]

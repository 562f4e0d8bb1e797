import json

import datasets
import pytest
from PIL import Image

from mm_models import ConversationCollator, evaluate, finetune, load_conversations
from mm_models.data.rows import read_prompts
from mm_models.errors import InputError
from tests.videos import about, write_video

CLIPS = ("a.mp4", "b.webm")


@pytest.fixture
def folder(tmp_path):
    for count, name in enumerate(CLIPS, 2):
        write_video(tmp_path / name, 10 * count, codec="libvpx" if "webm" in name else "libx264")
    Image.new("RGB", (8, 8)).save(tmp_path / "still.png")
    return tmp_path


def saved(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / "rows.jsonl"


def chat(question, **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "Up."}], **columns}


def prompt_of(row):
    parts = row["messages"][0]["content"]
    return [part["text"] or (part["type"], part["image"]["path"].rpartition("/")[2]) for part in parts]


CLIP, STILL = ("video", "a.mp4"), ("image", "still.png")
FORMS = [
    ({"video": "a.mp4", "question": "Where?", "answer": "Up."}, [CLIP, "Where?"]),
    ({"video_path": "a.mp4", "image": None, "prompt": "Where?", "completion": "Up."}, [CLIP, "Where?"]),
    ({"image": "a.mp4", "question": "Where?", "answer": "Up."}, [CLIP, "Where?"]),
    (chat("Where?<video>", videos=["a.mp4"], images=[]), ["Where?", CLIP]),
    (chat("<image>\nWhere?", video="a.mp4"), [CLIP, "Where?"]),
    (chat("<video>or<image>", videos=["a.mp4"], images=["still.png"]), [CLIP, "or", STILL]),
    (chat([{"type": "video", "path": "a.mp4"}, "Where?"]), [CLIP, "Where?"]),
    (chat([{"type": "video"}, "Where?"], videos=["a.mp4"]), [CLIP, "Where?"]),
    (chat("<image>Is <video> a tag?", image="still.png", videos=[]), [STILL, "Is <video> a tag?"]),
]


@pytest.mark.parametrize(("row", "prompt"), FORMS)
def test_each_form_takes_a_video(folder, row, prompt):
    data = load_conversations(saved(folder, row))
    assert prompt_of(data[0]) == prompt
    assert load_conversations(data)[0] == data[0]


def test_embedded_and_captioned_videos_are_read(folder):
    content = (folder / "a.mp4").read_bytes()
    rows = datasets.Dataset.from_list([{"clip": {"bytes": content, "path": None}, "question": "?", "answer": "Up."}])
    part = load_conversations(rows, columns={"video": "clip"})[0]["messages"][0]["content"][0]
    assert (part["type"], part["image"]["bytes"]) == ("video", content)

    (folder / "still.png").unlink()
    (folder / "a.txt").write_text("Stripes.")
    assert [prompt_of(row)[0] for row in load_conversations(folder, task="caption")] == [CLIP]
    Image.new("RGB", (8, 8)).save(folder / "a.JPG")  # now the caption is the photo's
    assert [prompt_of(row)[0] for row in load_conversations(folder, task="caption")] == [("image", "a.JPG")]


def test_a_folders_videos_are_asked_about_only_if_wanted(folder, caplog):
    assert [row.columns["image"] for row in read_prompts(folder, "What?")] == ["still.png"]
    assert "Videos need a model for video" in caplog.text
    assert len(list(read_prompts(folder, "What?", takes_videos=lambda: True))) == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<video>", video="cut.mp4"), "cut short"),
        (chat("<video>", video="../a.mp4"), "outside the data's folder"),
        (chat("<video><video>", video="a.mp4", image="still.png"), "markers do not match"),
        (chat("<video>", videos=[["still.png", "still.png"]]), "must be a file"),
        (chat([{"type": "video", "path": "a.mp4", "do_sample_frames": False}]), "all sampled alike"),
        ({"video": "", "question": "Where?", "answer": "Up."}, "'video': It is empty"),
        ({"video": "a.mp4", "label": "it", "points": [[1, 1]]}, "got a video"),
    ],
)
def test_a_bad_video_is_its_rows_error(folder, row, cause):
    (folder / "cut.mp4").write_bytes((folder / "a.mp4").read_bytes()[:-300])
    with pytest.raises(InputError, match=f"(?s)line 1.*{cause}"):
        load_conversations(saved(folder, row))


def test_the_collator_fills_video_parts_from_the_rows_column(folder, tiny):
    collate, answer = ConversationCollator(tiny("smolvlm2")[1]), [{"role": "assistant", "content": "Up."}]
    named = collate([{"messages": about(folder / "a.mp4") + answer}, chat("Hi")])
    filled = collate([{"messages": about(None) + answer, "videos": [folder / "a.mp4"]}, chat("Hi")])
    assert named["pixel_values"].shape[:2] == (2, 2)
    assert all(named[key].equal(filled[key]) for key in named)
    with pytest.raises(InputError, match="places for 0 videos"):
        collate([chat("Hi", videos=[folder / "a.mp4"])])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm2", pytest.param("molmo_o", marks=pytest.mark.exhaustive)])
def test_a_run_on_videos_keeps_its_sampling(folder, checkpoint, name):
    data, held_out = ([{"video": folder / clip, "question": "Where?", "answer": "Up."}] for clip in CLIPS)
    options = {"model": checkpoint(name), "num_frames": 2, "max_new_tokens": 2, "arguments": {"max_steps": 2}}
    run = finetune(data, folder / "run", eval_data=held_out, **options)
    report = evaluate(held_out, model=run.folder, max_new_tokens=2, output=folder / "report.html")
    assert report.results["loss"] == pytest.approx(run.after["loss"], abs=1e-4)
    assert (folder / "report.html").read_text().count("<img") >= 1
    with pytest.raises(InputError, match="It has a video"):
        finetune(data, folder / "rewarded", rewards=["exact_match"], **options)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_preferences_about_videos_are_learnt(folder, checkpoint):
    row = {"question": "Where?", "chosen": "Up.", "rejected": "Down."}
    data, held_out = ([row | {"video": folder / clip}] for clip in CLIPS)
    run = finetune(data, folder / "run", model=checkpoint("smolvlm2"), eval_data=held_out, arguments={"max_steps": 4})
    assert run.after["loss"] < run.before["loss"]

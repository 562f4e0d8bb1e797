import json

from PIL import Image

from mm_models import Chat, run_batch
from tests.videos import write_video


def test_a_folder_of_clips_is_answered_and_a_bad_one_stops_no_other(tiny, tmp_path):
    (folder := tmp_path / "clips").mkdir()
    clip = write_video(folder / "a.mp4")
    (folder / "cut.mp4").write_bytes(clip.read_bytes()[:-300])
    Image.new("RGB", (8, 8)).save(folder / "a.jpg")

    def answers(output, name, **options):
        run_batch(folder, tmp_path / output, model=tiny(name), prompt="What?", max_new_tokens=4, **options)
        return {row["image"]: row for row in map(json.loads, (tmp_path / output).read_text().split("\n")[:-1])}

    for name in ("smolvlm2", "smolvlm"):
        model, processor = tiny(name)
        rows = answers(f"{name}.jsonl", name, num_frames=2, per="document" if name == "smolvlm" else "page")
        chat = Chat(model, processor.changed({"num_frames": 2}), max_new_tokens=4)
        assert rows["a.mp4"]["answer"] == chat.ask("What?", [clip])
        assert "cut short" in rows["cut.mp4"]["error"]
    assert list(answers("videos.jsonl", "smolvlm2")) == ["a.jpg", "a.mp4", "cut.mp4"]
    assert list(answers("photos.jsonl", "smolvlm")) == ["a.jpg"]

import shutil
from pathlib import Path

from mm_models.batch.ledger import open_ledger


def test_the_migration_keeps_the_settings_and_every_answer(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "release" / "batch_v1.zip", tmp_path)
    with open_ledger(tmp_path / ".interrupted.jsonl.batch") as ledger:
        assert ledger.settings["columns"] == {"image": "photo"}
        assert [answer for (answer,) in ledger.sql("SELECT answer FROM v1_answers")] == ["7", "0"]

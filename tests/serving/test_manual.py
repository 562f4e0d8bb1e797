import re

import pytest
from PIL import Image

from tests.conversations import WIDE
from tests.test_docs import EXAMPLE, ROOT

MANUAL = (ROOT / "docs" / "serving.md").read_text("utf-8")


@pytest.mark.slow
def test_the_manuals_client_runs_and_its_metrics_exist(served, tmp_path, monkeypatch, capsys):
    server = served("chameleon_anole")
    monkeypatch.chdir(tmp_path)
    WIDE.save("photo.jpg")
    exec(
        "".join(code for not_run, code in EXAMPLE.findall(MANUAL) if not_run).replace(
            "http://127.0.0.1:8000", server.url
        ),
        {},
    )
    assert capsys.readouterr().out
    assert Image.open("red.png").size == Image.open("pear.png").size
    listed = re.findall(r"^\| (`.*?`) \|", MANUAL.partition("| Metric |")[2].partition("\n\n")[0], re.MULTILINE)
    offered = re.findall(r"# TYPE mm_models_(\w+)(?<!_created) ", server.fetch("/metrics")[1])
    assert set(re.findall(r"\w+", " ".join(listed))) == set(offered)

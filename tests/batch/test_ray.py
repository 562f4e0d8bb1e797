import base64
import pickle
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pyarrow as pa
import pytest

from mm_models.errors import InputError
from mm_models.parallel.ray_data import BlockWorker, Workers
from tests.batch.cluster import running_cluster
from tests.batch.helpers import questions, table
from tests.conversations import WIDE
from tests.data.helpers import write_rows

SERVE = """
import sys, ray, mm_models
from ray import serve
address, port, model = sys.argv[1:]
ray.init(address)
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": int(port)})
arguments = {"model": model, "name": "tiny", "replicas": "2", "max_batch_size": "1", "max_images": "1"}
serve.run(mm_models.ray_serve_app(arguments))
print("ready", flush=True)
sys.stdin.read()
serve.shutdown()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.mark.exhaustive
def test_two_workers_give_one_process_answers_although_one_is_killed(command, checkpoint, cluster):
    write_rows(Path("rows.jsonl"), [*questions(120), {"image": "gone.png"}])
    arguments = ["batch", "rows.jsonl", "--model", str(checkpoint("mllama")), "--temperature", "1"]
    arguments += ["--max-new-tokens", "8", "--max-batch-size", "1", "--output"]
    shared = [sys.executable, "-m", "mm_models", *arguments, "shared.jsonl", "--ray", cluster.address]
    draft = Path("shared.jsonl.part")
    impatient = cluster.environment | {"RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "1"}  # shorter than loading
    with Path("log").open("w") as log, subprocess.Popen(shared, env=impatient, stderr=log) as process:
        while process.poll() is None and not (draft.exists() and draft.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)  # so that rows are left, however long the search for workers takes
        try:
            workers = cluster.processes("BlockWorker")
            assert len(workers) == 2, Path("log").read_text()
            max(workers, key=lambda worker: worker.cpu_times().user).kill()
            assert draft.read_bytes().count(b"\n") < 100
        finally:
            process.send_signal(signal.SIGCONT)
    assert process.returncode == 0, Path("log").read_text()
    assert "120 new, 1 failed" in command(*arguments, "alone.jsonl").out
    assert table("shared.jsonl") == table("alone.jsonl")


@pytest.mark.exhaustive
def test_two_replicas_answer_behind_one_port(command, checkpoint, cluster, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = [sys.executable, "-c", SERVE, cluster.address, str(port), str(checkpoint("mllama"))]
    environment = cluster.environment | {"MM_MODELS_API_KEY": "sesame"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame", max_retries=0)
    url = "data:image/png;base64," + base64.b64encode(Path("photos/a.png").read_bytes()).decode()

    def ask(question, pictures=1, **options):
        content = [{"type": "image_url", "image_url": {"url": url}}] * pictures + [{"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="tiny", messages=messages, max_tokens=5, temperature=0, **options)

    with subprocess.Popen(program, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert b"ready\n" in process.stdout
        asked = [f"What is {number}?" for number in range(4)] * 6
        with ThreadPoolExecutor(6) as clients:
            replies = list(clients.map(ask, asked))
        wanted = {question: alone(WIDE, question) for question in set(asked)}
        assert [reply.choices[0].message.content for reply in replies] == [wanted[question] for question in asked]
        # Each replica reads the picture once, and then has it in its own cache.
        assert sum(reply.usage.prompt_tokens_details.cached_tokens == 0 for reply in replies) == 2
        pieces = (chunk.choices[0].delta.content or "" for chunk in ask(asked[0], stream=True))
        assert "".join(pieces) == wanted[asked[0]]
        with pytest.raises(openai.BadRequestError):
            ask("Which?", pictures=2)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        process.communicate()


@pytest.mark.parametrize(
    ("machines", "count", "use_gpus", "wanted"),
    [
        ([{"CPU": 4}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 1}], None, True, Workers(5, 1, 0)),
        ([{"CPU": 16, "GPU": 4}], 2, True, Workers(2, 1, 0)),
        ([{"CPU": 16, "GPU": 4}], None, False, Workers(1, 0, 16)),
        ([{}, {"CPU": 8}, {"CPU": 12}], None, True, Workers(2, 0, 8)),
        ([{"CPU": 8}, {"CPU": 8}], 3, True, Workers(3, 0, 4)),
        ([{"CPU": 16, "GPU": 4}], 5, True, "4 GPU"),
        ([{"CPU": 2}], 3, True, "2 core"),
        ([{}], None, True, "0 core"),
    ],
)
def test_workers_fit_the_cluster(machines, count, use_gpus, wanted):
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=wanted):
            Workers.for_machines(machines, count, use_gpus)
    else:
        assert Workers.for_machines(machines, count, use_gpus) == wanted


def test_a_mistake_on_a_worker_comes_back_as_it_was_raised():
    def refuse(*_):
        raise InputError("No such thing.")

    for start in (refuse, lambda: refuse):
        (found,) = BlockWorker(start)(pa.table({"pickle": [pickle.dumps([1])]}))["pickle"].to_pylist()
        assert repr(pickle.loads(found)) == "InputError('No such thing.')"


def test_no_cluster_is_started_unasked(batch, checkpoint):
    with pytest.raises(InputError, match="running cluster"):
        batch("photos", "out.csv", model=checkpoint("mllama"), ray="local")

"""Real processes for tests, forked from a server that has done the imports, which take most of a start.

    done = run(command, "ask", "Hi", "--model", folder)  # .returncode, .stdout, .stderr, .result
    with Process(function, argument, env={"NAME": "value"}) as process:  # killed at the end, if it still runs
        until(lambda: "Ready" in process.stdout)
        process.send_signal(signal.SIGTERM)
        assert process.wait().returncode == 0

The function must be a module's own, and its arguments and result must pickle. The process gets the test's folder and
environment. A test of what happens at import (what is imported, a variable such as HF_HOME) needs `subprocess`.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import constants

PATIENCE = 600  # seconds, after which a test stops waiting
PRELOADED = [
    "mm_models.hub.registration",
    "mm_models.cli.main",
    "mm_models.engine.engine",
    "transformers.trainer",
    "torch._inductor.compile_fx",  # DeepSpeed imports it
    "datasets",
    "peft",
    "pytest",
]
# As conftest.py leaves it, before any test has changed it.
FIRST_ENVIRONMENT = dict(os.environ)


@cache
def context():
    """The multiprocessing context of the server, for pipes and shared values. The first call starts it."""
    forked = multiprocessing.get_context("forkserver")
    forked.set_forkserver_preload(PRELOADED)
    with patch.dict(os.environ, FIRST_ENVIRONMENT, clear=True):
        forkserver.ensure_running()
    return forked


class Process:
    """Starts `function(*arguments)`. `env` adds to the environment, and `stdin` is all that the process can read."""

    def __init__(self, function, *arguments, env=None, stdin=""):
        self.temporary = tempfile.TemporaryDirectory(prefix="process-")
        self.folder = Path(self.temporary.name)
        for name, text in {"stdin": stdin, "stdout": "", "stderr": ""}.items():
            (self.folder / name).write_text(text, encoding="utf-8")
        environment = dict(os.environ) | {name: str(value) for name, value in (env or {}).items()}
        self.process = context().Process(target=enter, args=(self.folder, environment, function, arguments))
        self.process.start()
        self.pid = self.process.pid

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(encoding="utf-8", errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(encoding="utf-8", errors="replace")

    @property
    def returncode(self):
        """None while it runs, and minus the signal if one ended it."""
        return self.process.exitcode

    @property
    def result(self):
        """What the function returned."""
        assert self.wait().returncode == 0, self.stderr
        return pickle.loads((self.folder / "result").read_bytes())

    def wait(self):
        self.process.join(PATIENCE)
        assert self.returncode is not None, f"The process never ended:\n{self.stderr}"
        return self

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def enter(folder, environment, function, arguments):
    """In the new process."""
    gc.freeze()  # or each collection would walk, and so copy, all that the server has imported
    os.environ.clear()
    os.environ.update(environment)
    constants.HF_HUB_OFFLINE = environment.get("HF_HUB_OFFLINE") == "1"
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with (folder / name).open("a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    sys.stdin = (folder / "stdin").open(encoding="utf-8")
    (folder / "result").write_bytes(pickle.dumps(function(*arguments)))


def run(function, *arguments, **keywords):
    """A `Process` that has ended."""
    with Process(function, *arguments, **keywords) as process:
        return process.wait()


def command(*words):
    """Run `mm-models` with these words in the calling process. An error raises SystemExit with its message."""
    from mm_models.cli.main import main

    with patch.object(sys, "argv", ["mm-models", *map(str, words)]):
        try:
            main()
        except SystemExit as ended:
            if ended.code:
                raise


def until(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result

"""The helper that other tests rely on to see what a process did."""

import os
import signal
import sys
import time

import pytest

from tests.processes import Process, command, run, until

pytestmark = pytest.mark.slow


def echo(name):
    print(input())
    print(os.environ[name], file=sys.stderr)
    return os.getcwd()  # noqa: PTH109


def sleep():
    print("Ready")
    time.sleep(600)


def test_a_process_has_the_tests_folder_and_its_own_streams(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run(echo, "FRUIT", env={"FRUIT": "pear"}, stdin="Hello\n")
    assert (done.stdout, done.stderr, done.result) == ("Hello\n", "pear\n", str(tmp_path))


def test_a_failure_and_a_signal_are_reported():
    failed = run(command, "ask", "Hi", "--model", "./absent")
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: ")
    with Process(sleep) as process:
        until(lambda: "Ready" in process.stdout)
        process.send_signal(signal.SIGTERM)
        assert process.wait().returncode == -signal.SIGTERM

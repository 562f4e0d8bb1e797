"""Real ranks that run one call after another, since starting them is what takes the time."""

import faulthandler
import gc
import os
import tempfile
import traceback
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.processes import PATIENCE, Process, context


class Ranks(ExitStack):
    """They start at the first call, and again after one that failed. `close` ends them."""

    def __init__(self, count=2):
        super().__init__()
        self.count = count
        self.processes = {}  # by our end of the pipe to each, in the order of their ranks

    def start(self):
        self.callback(self.processes.clear)
        store = f"file://{self.enter_context(tempfile.TemporaryDirectory())}/store"
        for rank in range(self.count):
            ours, theirs = context().Pipe()
            with theirs:
                process = Process(serve, store, theirs, env=launcher_variables(rank, self.count))
            self.processes[self.enter_context(ours)] = self.enter_context(process)

    def run(self, function, *arguments):
        """What the call returned on each rank. Fails as soon as one rank does, for which the others may wait."""
        if not self.processes:
            self.start()
        for pipe in self.processes:
            pipe.send((function, arguments))
        results = {}
        while waited_for := [pipe for pipe in self.processes if pipe not in results]:
            pipe = wait(waited_for)[0]
            try:
                results[pipe], error = pipe.recv()
            except (EOFError, ConnectionError):
                error = self.processes[pipe].stderr[-4000:] or "It ended without a word."
            if error:
                rank = list(self.processes).index(pipe)
                self.close()
                pytest.fail(f"Rank {rank}:\n{error}", pytrace=False)
        return [results[pipe] for pipe in self.processes]


def launcher_variables(rank, count):
    """Ranks meet through a file, so nothing listens at MASTER_PORT and parallel runs cannot clash."""
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "lo"}
    cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return {name: str(value) for name, value in (places | loopback | cpu).items()}


def serve(store, pipe):
    """One rank. If a call hangs, it prints where and exits."""
    torch.set_num_threads(1)
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store, timedelta(seconds=PATIENCE), count, rank)
    while True:
        function, arguments = pipe.recv()
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        gc.freeze()  # DeepSpeed collects garbage again and again, which otherwise takes most of the time
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()

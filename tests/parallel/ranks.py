"""Runs many cases in one set of real ranks, since starting them is what takes the time.

A case is a function of a module, with JSON arguments. `python -m tests.parallel.ranks FOLDER` is one rank.
"""

import faulthandler
import gc
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from filelock import FileLock

CASE_TIMEOUT = 180  # seconds, after which a rank prints where it hangs and exits
ROOT = Path(__file__).parents[2]


class Ranks:
    """`cases` maps a name to (function, *arguments). pytest's workers share one run."""

    def __init__(self, tmp_path_factory, name, cases, count=2):
        base = tmp_path_factory.getbasetemp()
        self.folder, self.count = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name, count
        with FileLock(f"{self.folder}.lock"):
            if not self.folder.exists():
                self.folder.mkdir()
                self.run(cases(self.folder))

    def run(self, cases):
        calls = {name: [function.__module__, function.__name__, *rest] for name, (function, *rest) in cases.items()}
        (self.folder / "cases.json").write_text(json.dumps(calls, default=str))
        processes = []
        try:
            for rank in range(self.count):
                with (self.folder / f"{rank}.log").open("w") as log:
                    command = [sys.executable, "-m", __name__, self.folder]
                    environment = os.environ | launcher_variables(rank, self.count)
                    processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
            for process in processes:
                process.wait(CASE_TIMEOUT * (len(cases) + 1))
        finally:
            for process in processes:
                process.kill()

    def results(self, case):
        """What the case returned on each rank. Fails if it raised on any, or never ended."""
        results = []
        for rank in range(self.count):
            report = self.folder / f"{rank}.json"
            outcome = json.loads(report.read_text()).get(case) if report.exists() else None
            assert outcome, f"Rank {rank} ended before {case}:\n{(self.folder / f'{rank}.log').read_text()[-4000:]}"
            assert "error" not in outcome, f"Rank {rank}:\n{outcome['error']}"
            results.append(outcome["result"])
        return results


def launcher_variables(rank, count):
    """Ranks meet through a file, so nothing listens at MASTER_PORT and parallel runs cannot clash."""
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "lo"}
    cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
    return {name: str(value) for name, value in (places | loopback | cpu).items()}


def main(folder):
    faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True)
    import torch.distributed as dist

    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = timedelta(seconds=CASE_TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder / 'store'}", timeout, count, rank)
    report = {}
    for name, (module, function, *arguments) in json.loads((folder / "cases.json").read_text()).items():
        faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True)
        case = getattr(import_module(module), function)
        gc.freeze()  # DeepSpeed collects garbage again and again, which otherwise takes most of the time
        try:
            report[name] = {"result": case(*arguments)}
        except Exception:
            report[name] = {"error": traceback.format_exc()}
        (folder / f"{rank}.json").write_text(json.dumps(report))
        dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A stream of items worked on by one process for each GPU of a Ray cluster. Ray Data schedules and retries."""

import logging
import math
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..errors import CheckpointError, InputError, require_extra

logger = logging.getLogger(__name__)
Start = Callable[[], Callable[[Iterable[Any]], Iterable[Any]]]  # loads a model, and returns what maps items to results

MISTAKES = (InputError, CheckpointError, OSError, ImportError)
MAX_RETRIES = 3  # of a block whose worker died. Ray's default is for ever, even if that block is what kills it


@contextmanager
def joined_cluster(address: str, workers: int | None, use_gpus: bool) -> Iterator["Workers"]:
    require_extra("ray", "`ray`", "ray")
    import ray

    if address in ("", "local"):  # for which Ray would start a cluster, open to the network
        raise InputError("`ray` takes a running cluster's HOST:PORT, or auto. Start one with: ray start --head")
    was_joined = ray.is_initialized()  # by the caller, whose connection stays open
    if was_joined and address not in ("auto", ray.get_runtime_context().gcs_address):
        raise InputError(f"This program has joined another Ray cluster than {address}. Give `ray` as auto.")
    try:
        if not was_joined:
            ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield Workers.for_machines([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, use_gpus)
    finally:
        if not was_joined:
            ray.shutdown()


@dataclass(frozen=True)
class Workers:
    count: int
    gpus: int  # of each
    cores: int  # of each that has no GPU. Ray sets its number of threads to this

    @classmethod
    def for_machines(cls, machines: list[dict[str, float]], count: int | None, use_gpus: bool) -> "Workers":
        """One for each GPU. Without any, the workers share the machines' cores evenly."""
        if gpus := int(sum(machine.get("GPU", 0) for machine in machines)) * use_gpus:
            if count and count > gpus:
                raise InputError(f"The cluster has {gpus} GPU(s), which is too few for {count} workers.")
            return cls(count or gpus, gpus=1, cores=0)
        sizes = [int(machine["CPU"]) for machine in machines if machine.get("CPU", 0) >= 1]
        count = count or max(len(sizes), 1)
        if count > sum(sizes):
            raise InputError(f"The cluster has {sum(sizes)} core(s), which is too few for {count} worker(s).")
        cores = max(each for each in range(1, max(sizes) + 1) if sum(size // each for size in sizes) >= count)
        return cls(count, gpus=0, cores=cores)

    def map(self, start: Start, max_block_size: int, items: Iterable[Any], count: int) -> Generator[Any, None, None]:
        """A result for each of the `count` items, in any order. They wait in the object store, which spills."""
        import pyarrow as pa
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.WARNING)
        size = min(max_block_size, math.ceil(count / (4 * self.count)))
        remaining = iter(items)
        blocks: list[Any] = []  # references to tables
        while block := list(islice(remaining, size)):
            blocks.append(ray.put(pa.table({"pickle": pa.array([pickle.dumps(block)], pa.large_binary())})))
        pool = min(self.count, len(blocks))
        logger.info("%d worker(s), each with %s.", pool, "a GPU" if self.gpus else f"{self.cores} core(s)")
        results = ray.data.from_arrow_refs(blocks).map_batches(
            BlockWorker,
            fn_constructor_args=[start],
            batch_size=1,  # each of Ray's rows is one of our blocks
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=pool),
            num_gpus=self.gpus,
            num_cpus=self.cores,
            max_task_retries=MAX_RETRIES,
        )
        results.context.enable_progress_bars = results.context.print_on_execution_start = False
        results.context.execution_no_progress_timeout_s = -1  # loading, or one block on a CPU, may take hours
        try:
            for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for found in map(pickle.loads, pa.table(table)["pickle"].to_pylist()):
                    if isinstance(found, Exception):
                        raise found
                    yield from found
        except ray.exceptions.RayActorError as error:
            raise OSError(f"A worker died again and again. Run it again to resume. {error}") from error


class BlockWorker:
    """A user's mistake travels back as a value, since Ray would bury it in tracebacks."""

    def __init__(self, start: Start) -> None:
        self.mistake: Exception | None = None
        try:
            self.work = start()
        except MISTAKES as error:
            self.mistake = error

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        found = [pickle.dumps(self.results(pickle.loads(block))) for block in table["pickle"].to_pylist()]
        return pa.table({"pickle": pa.array(found, pa.large_binary())})

    def results(self, items: list[Any]) -> list[Any] | Exception:
        try:
            return self.mistake or list(self.work(items))
        except MISTAKES as error:
            return error

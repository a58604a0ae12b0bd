"""Real ranks for tests. The processes are kept between tests; each job gets a process group of its own."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

TIMEOUT_S = 300


def _serve(connection):
    torch.set_num_threads(1)
    while True:
        rank, world_size, store, job = connection.recv()
        os.environ["LOCAL_RANK"] = str(rank)
        os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
        try:
            function, args, kwargs = cloudpickle.loads(job)
            on_gpus = torch.cuda.device_count() >= world_size
            torch.use_deterministic_algorithms(on_gpus)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
                init_method=f"file://{store}",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=TIMEOUT_S),
            )
            result = cloudpickle.dumps(function(*args, **kwargs))
            dist.all_reduce(torch.zeros(1))  # nobody closes a socket that a peer still reads
            dist.destroy_process_group()
            connection.send((True, result))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class RankPool:
    """`pool(n, function, *args)` calls the function on n ranks and returns their results, in rank order."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor"])
        self._workers = []

    def __call__(self, world_size, function, *args, **kwargs):
        while len(self._workers) < world_size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        try:
            return self._run(world_size, cloudpickle.dumps((function, args, kwargs)))
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise

    def _run(self, world_size, job):
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._workers[:world_size])}
        results = [None] * world_size
        with tempfile.TemporaryDirectory() as folder:
            for connection, rank in waiting.items():
                connection.send((rank, world_size, f"{folder}/store", job))
            while waiting:
                ready = wait(list(waiting), TIMEOUT_S)
                assert ready, f"ranks {sorted(waiting.values())} did not finish"
                for connection in ready:
                    rank = waiting.pop(connection)
                    succeeded, result = connection.recv()
                    assert succeeded, f"rank {rank} failed:\n{result}"
                    results[rank] = cloudpickle.loads(result)
        return results

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers.clear()

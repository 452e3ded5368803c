"""A program that is sent to a rented machine, to try the GPUs of one worker: each alone, and then together.

Its arguments are the seconds that a collective may take, and the GPUs' UUIDs. Its last line is the outcome:
MARKER, one of the codes, and what there is to say.
"""

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

MARKER = "roundhouse-says"
WORKS = "works"
COLLECTIVES_FAIL = "collectives-fail"
FAILS = "fails"


def check(seconds: float, uuids: list[str]) -> str:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    if listing := subprocess.run(["nvidia-smi", "-i", ",".join(uuids)], capture_output=True).returncode:
        return f"{FAILS} nvidia-smi ends with status {listing}"
    if not importlib.util.find_spec("torch"):
        return WORKS
    importlib.import_module("torch")  # once for all the processes; CUDA starts only after the fork
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        left = [fork(target=try_gpu, args=(rank, len(uuids), seconds, folder)) for rank in range(len(uuids))]
        for process in left:
            process.start()
        while left:
            ended = wait([process.sentinel for process in left])
            left.remove(process := next(other for other in left if other.sentinel in ended))
            process.join()
            if process.exitcode:
                for other in left:
                    other.kill()
                errors = sorted(Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
                # A process that hung may have taken its peers down with it.
                if -signal.SIGALRM in [running.exitcode for running in (process, *left)]:
                    return f"{COLLECTIVES_FAIL} a collective hangs"
                if errors:
                    return errors[0].read_text()
                return f"{FAILS} the check ended with status {process.exitcode}"
    return WORKS


def try_gpu(rank: int, count: int, seconds: float, folder: str) -> None:
    import torch
    import torch.distributed as dist

    # The stand-in sets ROUNDHOUSE_CHECK_DEVICE, because its instances have no GPU.
    device = os.environ.get("ROUNDHOUSE_CHECK_DEVICE", f"cuda:{rank}")
    cause = f"{FAILS} "
    try:
        ones = torch.ones(64, 64, device=device)
        assert (ones @ ones).sum().item() == 64**3, "it multiplies wrongly"
        if count > 1:
            cause = f"{COLLECTIVES_FAIL} a collective hangs or fails: "
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
                "lo" if sys.platform == "linux" else "lo0"
            )
            if device != "cpu":
                torch.cuda.set_device(device)
            store = dist.FileStore(f"{folder}/store", count)
            dist.init_process_group(
                "gloo" if device == "cpu" else "nccl", store=store, rank=rank, world_size=count
            )
            signal.setitimer(signal.ITIMER_REAL, seconds)  # The signal ends a process that is stuck in NCCL.
            dist.all_reduce(ones)
            assert ones.sum().item() == count * 64**2, "the sum is wrong"
    except Exception as error:
        Path(folder, f"error-{rank}").write_text(cause + " ".join(str(error).split())[:250])
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    print(MARKER, check(float(sys.argv[1]), sys.argv[2:]))

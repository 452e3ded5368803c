"""What real GPUs do, played by torch's own switches and errors."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.contract import GPU_FAULT
from scheduler_app.protocol.layout import Layout, TensorSpec
from scheduler_app.worker.errors import JobError, describe
from scheduler_app.worker.jobs import measuring
from scheduler_app.worker.jobs.data import Batch


def largest_batch(step, processes=1):
    model = torch.nn.Linear(1000, 1000)
    optimizer = torch.optim.SGD(model.parameters())
    stepper = SimpleNamespace(device=torch.device("meta"), model=model, optimizers=optimizer, step=step)
    return measuring.largest_batch(stepper, Batch(torch.zeros(4), 4), None, processes)


def failing_above(limit, error):
    def step(batches, tally):
        if len(batches[0].content) > limit:
            raise RuntimeError(error)

    return step


@pytest.mark.parametrize(
    "error",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
    ],
)
def test_each_way_of_saying_that_a_gpu_is_full_bounds_the_batch(error):
    assert largest_batch(failing_above(9, error)) == 9


def test_the_search_stops_at_attentions_limit_and_takes_no_crash_for_a_full_gpu():
    assert largest_batch(failing_above(65_535, "CUDA error: invalid configuration argument")) == 65_535
    with pytest.raises(RuntimeError, match="illegal"):
        largest_batch(failing_above(9, "CUDA error: an illegal memory access was encountered"))


def test_several_processes_search_beside_a_second_copy_of_the_gradients(monkeypatch):
    made = []
    monkeypatch.setattr(torch, "zeros_like", lambda tensor: made.append(tensor.numel()))
    for processes, copied in ((1, 0), (2, 1_001_000)):
        largest_batch(failing_above(0, "out of memory"), processes)
        assert sum(made) == copied


def test_the_searchs_peak_is_not_the_runs(train):
    code = """
        def compute_loss(model, batch):
            if len(batch[0]) == 64:  # only the search gets here
                torch.ones(1 << 27)
                raise MemoryError
            return model(batch[0]).sum()
    """
    run = train(code, find_max_batch=True, nodes=1, rounds=1)
    assert run.environment["max_batch"] == 63 and run.workers.get().peak_memory < 512 << 20


@pytest.mark.parametrize(
    ("error", "is_the_machines"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: unspecified launch failure", True),
        ("CUDA error: unknown error", True),
        ("CUDA out of memory", False),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_a_broken_gpu_is_not_the_jobs_fault(error, is_the_machines):
    assert (describe(RuntimeError(error), "/job").signature == GPU_FAULT) == is_the_machines


def test_bf16_is_warned_of_where_it_is_emulated_and_refused_where_it_is_missing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    for capability, warns in (((7, 5), True), ((8, 0), False)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, found=capability: found)
        assert bool(measuring.bf16_warning(torch.device("cuda"))) == warns
    assert not measuring.bf16_warning(torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(JobError, match=r"needs torch 2\.6"):
        measuring.bf16_warning(torch.device("mps"))


def test_the_codec_needs_no_bit_shift():
    class WithoutShifts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "shift" not in str(function)
            return function(*args, **kwargs or {})

    codec, [piece] = Codec("int4"), Layout([TensorSpec("w", "trainable", "float32", (4096,))]).pieces
    values = torch.arange(4096.0) % 15 - 7
    with WithoutShifts():
        assert codec.decode(piece, codec.encode(piece, values)).equal(values)

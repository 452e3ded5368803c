"""Quantized layers, frozen weights, and the files that `init-from` reads."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from scheduler_app.protocol.layout import TensorSpec
from scheduler_app.protocol.tensors import DTYPES, bytes_of, digest_of, same_bytes
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.model import digests
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.model.starting_weights import load_starting_weights
from tests.training import errors, exported, resume


class Scaled(nn.Module):
    """As bitsandbytes' layers are."""

    def __init__(self, code=1):
        super().__init__()
        self.weight = nn.Parameter(torch.full((8,), code, dtype=torch.uint8), requires_grad=False)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.absmax"] = torch.ones(2)


def holding(**tensors):
    layer = nn.Module()
    for name, tensor in tensors.items():
        register = layer.register_parameter if isinstance(tensor, nn.Parameter) else layer.register_buffer
        register(name, tensor)
    return layer


def model_with(layer):
    return nn.ModuleDict({"head": nn.Linear(2, 2, bias=False), "base": layer})


def roles(specs):
    return {spec.name: spec.role for spec in specs if spec.name != "head.weight"}


def wrapper(*, trains=False):
    return nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)), requires_grad=trains)


@pytest.mark.parametrize(
    ("layer", "frozen"),
    [
        (Scaled(), ["base.weight"]),
        (
            holding(qweight=torch.ones(4, dtype=torch.int32), scales=torch.ones(2)),
            ["base.qweight", "base.scales"],
        ),
        (holding(weight=wrapper()), ["@base.weight.a", "@base.weight.b"]),
        (nn.Linear(2, 2, device="meta").requires_grad_(False), []),
    ],
    ids=["bitsandbytes", "GPTQ", "torchao", "offloaded"],
)
def test_nothing_of_a_quantized_layer_travels_as_a_buffer(layer, frozen):
    state = ModelState(model_with(layer))
    first = state.describe()

    assert roles(first) == dict.fromkeys(frozen, "frozen")
    assert state.describe(first, thoroughly=True) == first


def test_a_run_that_stored_scales_as_buffers_goes_on_without_them():
    state = ModelState(model_with(Scaled()))
    own = state.describe()
    stored = [*own, TensorSpec("base.weight.absmax", "buffer", "float32", (2,))]

    state.adopt(stored, own)

    assert state.describe(stored) == own


def test_a_wrapper_that_cannot_be_merged_is_refused_and_never_read():
    with pytest.raises(JobError, match=r"base\.weight is a TwoTensor"):
        ModelState(model_with(holding(weight=wrapper(trains=True)))).describe()
    with pytest.raises(TypeError, match="no memory of its own"):
        bytes_of(wrapper())


@pytest.mark.parametrize("size", [6, 7, digests.WORDS_AT_ONCE * 2 + 6])
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.neg_, lambda data: data.copy_(data.flip(0)), lambda data: data[-1].add_(1)],
    ids=["negated", "reordered", "last"],
)
def test_frozen_weights_are_hashed_once_and_any_change_is_still_found(monkeypatch, size, change):
    hashed = []
    monkeypatch.setattr(digests, "digest_of", lambda tensor: hashed.append(1) or digest_of(tensor))
    table = nn.Parameter((torch.arange(size) % 50).bfloat16(), requires_grad=False)
    state = ModelState(model_with(holding(table=table)))
    first = state.describe()

    assert (state.describe(first, thoroughly=True), len(hashed)) == (first, 1)
    change(table.data)
    assert roles(state.describe(first, thoroughly=True)) == {"base.table": "buffer"}


def test_init_from_refuses_codes_that_belong_to_other_scales(tmp_path):
    save_file(model_with(Scaled(code=1)).state_dict(), tmp_path / "file")

    load_starting_weights(model_with(Scaled(code=1)), tmp_path / "file")
    with pytest.raises(JobError, match=r"another quantized base\.weight"):
        load_starting_weights(model_with(Scaled(code=2)), tmp_path / "file")


def test_a_run_resumes_after_training_has_cast_a_frozen_bias(train):
    code = """
        class Casting(nn.Linear):
            def forward(self, inputs):
                self.bias.data = self.bias.data.bfloat16()
                return inputs @ self.weight.T + self.bias

        def make_model():
            model = Casting(4, 3)
            model.bias.requires_grad_(False).fill_(0.5)
            return model
    """
    run = resume(train(code, nodes=1, rounds=2), rounds=3)

    assert (run.state, errors(run), exported(run)["bias"].tolist()) == ("FINISHED", [], [0.5] * 3)


def test_a_run_starts_from_any_export(train):
    code = f"""
        class Counting(nn.Linear):
            get_extra_state = lambda self: {{"calls": 0}}
            set_extra_state = lambda self, state: None

        def make_model(fill=1):
            model = Counting(4, 3)
            for name in {list(DTYPES)}:
                model.register_buffer(f"as_{{name}}", torch.full((8,), fill).to(getattr(torch, name)))
            return model
    """
    first = train(code, nodes=1, rounds=1)
    second = train(code, nodes=1, rounds=1, lr=0, params={"fill": 0}, init_from=first.label)

    assert (second.state, errors(second)) == ("FINISHED", [])
    before, after = exported(first), exported(second)
    assert len(before) == len(DTYPES) + 2
    assert all(same_bytes(tensor, after[name]) for name, tensor in before.items())

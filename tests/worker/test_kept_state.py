import torch
from torch import nn

from scheduler_app.worker.sync import kept_state


def test_a_kept_state_goes_only_to_the_same_kind_of_optimizer_with_the_same_groups(tmp_path):
    first, second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    stopped, path = torch.optim.Adam([first, second]), tmp_path / "kept"
    (first.sum() - second.sum()).backward()
    stopped.step()
    kept_state.keep(path, [stopped])

    regrouped = torch.optim.Adam([{"params": [second]}, {"params": [first]}])
    for mended in (regrouped, torch.optim.SGD([first, second], 0.1, momentum=0.9)):
        assert not kept_state.take_up(path, [mended]) and not mended.state
    same = torch.optim.Adam([first, second])
    assert kept_state.take_up(path, [same])
    torch.testing.assert_close(same.state[second], stopped.state[second])

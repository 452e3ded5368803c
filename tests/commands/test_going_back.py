"""`export --round`, `export --extras` and `resume --round`, as they are typed."""

from safetensors.torch import load_file

COUNTS_ITS_STEPS = """
    criterion = nn.ParameterDict({"centre": torch.zeros(1)})

    def make_optimizer(model, lr):
        return torch.optim.SGD([*model.parameters(), *criterion.parameters()], lr)

    def compute_loss(model, batch):
        return -criterion["centre"].sum()
"""


def test_a_run_goes_on_from_a_kept_round_at_a_new_rate(transactional_db, command, write_job, tmp_path):
    def centre(*flags):
        done = command("export", label, "centre.safetensors", "--extras", *flags)
        assert done.status == 0, done.err
        return load_file(tmp_path / "centre.safetensors")["criterion.centre"].item()

    settings = ["--nodes", 1, "--rounds", 6, "--local-steps", 2, "--lr", 1, "--keep-every", 2]
    label = command("train", write_job(COUNTS_ITS_STEPS), *settings, "--json").document["runs"][0]["id"]
    assert (centre(), centre("--round", 1)) == (12, 4)

    refused = command("resume", label, "--round", 2)
    assert (refused.status, centre()) == (2, 12) and "rounds 1, 3, " in refused.err

    assert command("resume", label, "--round", 1, "--lr", 0.5).status == 0
    assert centre() == 4 + 4 * 2 * 0.5

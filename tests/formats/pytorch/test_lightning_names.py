"""Lightning's files end in `.ckpt`, as other programs' do."""

import pytest
import torch


@pytest.mark.parametrize(
    "job", [["convert", "a.ckpt"], ["merge", "a.ckpt", "a.ckpt", "--average", "-o"]]
)
def test_a_ckpt_that_is_made_from_pytorchs_is_pytorchs(ptree, tmp_path, monkeypatch, job):
    monkeypatch.chdir(tmp_path)
    torch.save(state := {"state_dict": {"net.weight": torch.ones(2)}, "epoch": 3}, "a.ckpt")
    ptree(*job, "b.ckpt")
    torch.testing.assert_close(torch.load("b.ckpt", weights_only=True), state)

"""What is removed is what was named."""

import os

from ptreecli.storage.locate import locate
from ptreecli.storage.removal import finish_removals, remove_whole


def test_dots_after_a_link_lead_where_the_system_takes_them(tmp_path):
    for run in ("here", "there"):
        for name in ("1", "2", ".0.ptree-removed"):
            (tmp_path / run / name).mkdir(parents=True)
    (tmp_path / "here/latest").symlink_to(tmp_path / "there/2")
    run = locate(f"{tmp_path}/here/latest/..")
    remove_whole(run / "1")
    finish_removals(run)
    assert os.listdir(tmp_path / "there") == ["2"]
    assert sorted(os.listdir(tmp_path / "here")) == [".0.ptree-removed", "1", "2", "latest"]

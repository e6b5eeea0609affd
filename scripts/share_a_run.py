"""A trainer saves into a folder while another process prunes it without a pause. Neither may fail.

Run it as `python -m scripts.share_a_run [SAVES]`.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ptreecli as pt
from ptreecli.cli.main import main

RULES = (["--keep-last", "1"], ["--keep-last", "3", "--slim", "opt_state"])


def state(step):
    layers = [np.full(64, step + n, "float32") for n in range(3)]
    return {"params": layers, "frozen": np.ones(64), "opt_state": [-each for each in layers]}


def prune_until_done(run):
    for rules in itertools.cycle(RULES):
        main(["prune", str(run), *rules, "--yes", "--json"], standalone_mode=False)
        sys.stdout.flush()
        if (run.parent / "done").exists():
            return


def share(folder, saves):
    """How many prunes ran, and how many steps they removed and slimmed."""
    run = pt.Run(folder / "run", keep_last=3)
    run.save(0, state(0), background=False)
    command = [sys.executable, __file__, "--prune", folder / "run"]
    with (folder / "out").open("w") as out, subprocess.Popen(command, stdout=out) as pruner:
        try:
            while pruner.poll() is None and not (folder / "out").stat().st_size:
                run.save(run.latest + 1, state(0), background=False)
            for step in range(first := run.latest + 1, first + saves):
                run.save(step, state(step))
            run.wait()
        finally:
            (folder / "done").touch()
    assert pruner.returncode == 0, "prune has failed"
    assert np.array_equal(run.load()["opt_state"], state(step)["opt_state"])
    assert pt.validate(folder / "run").ok
    done = [json.loads(line) for line in (folder / "out").read_text().splitlines()]
    counts = {name: sum(len(each[name]) for each in done) for name in ("removed", "slimmed")}
    return {"saves": saves, "prunes": len(done)} | counts


if __name__ == "__main__":
    if sys.argv[1:2] == ["--prune"]:
        prune_until_done(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(share(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1000))

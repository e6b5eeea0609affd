"""Fuzz the parsers with atheris, each in a process of its own."""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help="which parsers (all)")
parser.add_argument("--seconds", type=int, default=60, help="for each target (60)")
parser.add_argument("--keep", type=Path, default=Path(), help="where failing inputs are saved (.)")
parser.add_argument("--list", action="store_true", help="name the targets")
parser.add_argument("--here", type=Path, help=argparse.SUPPRESS)  # Run one, in this folder.
options = parser.parse_args()


def fuzz(name, folder):
    import atheris

    with atheris.instrument_imports(include=["ptreecli"]):
        from fuzzing.targets import Trial, mutated

        trial = Trial(name, folder)
        trial(trial.seed)  # Readers are imported as they are needed.

    def mutate(data, most, seed):
        """libFuzzer alone seldom keeps JSON well formed."""
        return mutated(data, random.Random(seed))[:most] if seed % 2 else atheris.Mutate(data, most)

    (corpus := folder / "corpus").mkdir()
    (corpus / "seed").write_bytes(trial.seed)
    flags = {
        "max_total_time": options.seconds,
        "max_len": 2 * len(trial.seed) + 4096,
        "timeout": 20,
        "rss_limit_mb": 1536,
        "artifact_prefix": options.keep.resolve() / f"{name}-",
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, trial, custom_mutator=mutate)
    atheris.Fuzz()


def fuzz_each(names):
    failed = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "fuzzing", name, "--here", folder]
            command += ["--seconds", str(options.seconds), "--keep", options.keep]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = done.stdout.decode(errors="replace").splitlines()
        print(f"{name}: {'FAILED' if done.returncode else lines[-1]}", flush=True)
        if done.returncode:
            print(*lines[-40:], sep="\n")
            failed.append(name)
    return failed


if options.here:
    fuzz(options.targets[0], options.here)
else:
    from fuzzing.targets import TARGETS

    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"unknown targets: {', '.join(sorted(unknown))}")
    if options.list:
        print(*TARGETS, sep="\n")
    elif failed := fuzz_each(options.targets or TARGETS):
        sys.exit(f"failed: {', '.join(failed)}")

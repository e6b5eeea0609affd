"""A model on the Hub, against its own client. This suite needs the network."""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import PTREE, MiB, run_once

MODEL = "distilbert/distilgpt2"
PEER = f"import huggingface_hub; huggingface_hub.get_safetensors_metadata({MODEL!r})"
# Counts at the sockets, so that listings and the headers of HTTP count too.
COUNTED = """
import socket, ssl, sys
from ptreecli.cli.main import main

def counting(receive):
    def counted(*arguments):
        sizes.append(receive(*arguments))
        return sizes[-1]
    return counted

sizes = []
for kind in (ssl.SSLSocket, socket.socket):
    kind.recv_into = counting(kind.recv_into)
main(sys.argv[2:], standalone_mode=False)
open(sys.argv[1], "w").write(str(sum(sizes)))
"""


def run(bench):
    with tempfile.TemporaryDirectory() as empty:
        uncached, count = ["env", f"HF_HUB_CACHE={empty}"], Path(empty) / "count"
        job, arguments = "`inspect hf://` of distilgpt2 (336 MiB)", ["inspect", f"hf://{MODEL}"]
        run_once([*uncached, sys.executable, "-c", COUNTED, count, *arguments])
        received = int(count.read_text())
        peer = [*uncached, sys.executable, "-c", PEER]
        costs = bench.race({"ours": [*uncached, PTREE, *arguments], "peer": peer})
    times = costs["ours"].seconds / costs["peer"].seconds
    measured = f"{received / 1024:.0f} KiB, in {times:.2f} × the time of `get_safetensors_metadata`"
    bench.row(f"{job}: download", measured, "< 1 MiB", 1024 < received < MiB)

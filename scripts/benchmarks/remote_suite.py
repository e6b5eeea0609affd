"""Buckets, on MinIO behind a proxy, and the cost of planning and scheduling a very large job."""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import inputs, servers
from benchmarks.harness import PTREE, GiB, MiB, remove, run_once

LATENCY = 0.030
ARRAYS, ARRAY_BYTES = 1000, 64 << 10


def run(bench):
    planning(bench, "zarr, a file for each", terabyte(bench))
    planning(bench, "native zarr", native_terabyte(bench))
    scheduling(bench)
    resuming(bench)
    if not shutil.which("minio"):
        bench.row("buckets", "not measured: `minio` is not on the PATH", "", False)
        return
    with (
        tempfile.TemporaryDirectory(dir=bench.folder) as data,
        servers.minio(data) as server,
        servers.Proxy(server.port) as proxy,
        servers.environment(servers.cloud_settings(server.url)),
    ):
        client = servers.s3_client(server.url)
        client.create_bucket(Bucket="bench")
        for name, path in many_arrays(bench).items():
            for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
                key = f"{name}/{file.relative_to(path)}".removesuffix("/.")
                client.put_object(Bucket="bench", Key=key, Body=file.read_bytes())
        with servers.environment(servers.cloud_settings(proxy.url)):
            inspecting(bench, proxy)
        with (
            servers.distant(server.port, LATENCY) as url,
            servers.environment(servers.cloud_settings(url)),
        ):
            latency(bench)
        throughput(bench)


def many_arrays(bench):
    random = "np.random.default_rng(0).standard_normal"
    tree = f"{{f'w{{n}}': {random}({ARRAY_BYTES // 4}, 'f4') + n for n in range({ARRAYS})}}"
    savers = {
        "many.zarr": "pt.save(path, tree)",
        "many.safetensors": "import safetensors.numpy as st; st.save_file(tree, path)",
        "many.ocdbt": "pt.save(path, tree)",
        "many-orbax": "save_orbax(path, tree)",
        "many.npz": "np.savez(path, **tree)",
    }
    start = f"import numpy as np, ptreecli as pt\ntree = {tree}\n"
    return {name: inputs.made(bench.folder / name, start + code) for name, code in savers.items()}


def inspecting(bench, proxy):
    for name, path in many_arrays(bench).items():
        proxy.requests = []
        run_once([PTREE, "inspect", f"s3://bench/{name}"])
        requests, data = proxy.requests, array_ranges(path)
        reads = [(path / r.key.partition(name)[2][1:], *r.range) for r in requests if r.is_read]
        fetched = sum(
            max(min(stop, end) - max(start, begin), 0)
            for file, start, stop in reads
            for begin, end in data.get(file, ())
        )
        # An npz has a header before each array: it takes a request for each, or the small arrays.
        most, may_fetch = {"zarr": 5, "safetensors": 5}.get(name[5:], 20), name.endswith("npz")
        bench.row(
            f"inspect {ARRAYS:,} arrays in a bucket: {name[5:]}",
            f"{len(requests):,} requests, {fetched:,} bytes of array data",
            f"≤ {most} requests" + ", no array data" * (not may_fetch),
            len(requests) <= most and (may_fetch or not fetched),
        )


def array_ranges(path):
    """Where the array data of a local checkpoint lies, by file."""
    import ptreecli as pt
    from ptreecli.lazy.scratch import Scratch
    from ptreecli.storage.store import Location

    ranges = {}
    with Scratch() as scratch:
        for _, leaf in pt.open(path).leaves():
            (leaf,) = leaf.sources()
            span = leaf.chunk((0,), scratch).span if hasattr(leaf, "chunk") else leaf.span
            offset, source = span.offset, span.source
            while not isinstance(source, Location):  # A member of an archive.
                outer = source.locate()
                offset, source = offset + outer.offset, outer.source
            ranges.setdefault(Path(source.key), []).append((offset, offset + span.length))
    assert sum(map(len, ranges.values())) == ARRAYS
    return ranges


def latency(bench):
    for format in ("zarr", "safetensors"):
        output = bench.folder / f"downloaded.{format}"
        command = [PTREE, "convert", "s3://bench/many.zarr", output]
        ours = bench.race({"ours": command}, outputs=[output])["ours"]
        serial = bench.race({"one": [*command, "--jobs", "1"]}, outputs=[output], runs=1)["one"]
        job = f"download {ARRAYS:,} arrays of 64 KiB to {format}, with 30 ms of latency"
        bench.faster(job, ours, serial, "--jobs 1", 8)


def throughput(bench):
    output = bench.folder / "downloaded.zarr"
    jobs = {
        "upload 1 GiB of zarr": (inputs.native(bench), "s3://bench/up.zarr"),
        "upload 1 GiB as one safetensors file": (inputs.native(bench), "s3://bench/up.safetensors"),
        "download 1 GiB of zarr": ("s3://bench/up.zarr", output),
    }
    for job, ends in jobs.items():
        cost = bench.race({job: [PTREE, "convert", *ends]}, outputs=[output], runs=1)[job]
        measured = f"{cost}, {cost.cpu:.1f} s of CPU"
        bench.row(job, measured, "≤ 512 MiB + 150 MiB", cost.peak <= 662 * MiB)


def terabyte(bench):
    """100 arrays of 1,000 chunks of 10 MB in plain zarr. The files are holes, and take no space."""
    root = bench.folder / "terabyte.zarr"
    if (root / "zarr.json").exists():
        return root
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [1000 * 500, 5000],
        "data_type": "float32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [500, 5000]}},
        "chunk_key_encoding": {"name": "v2"},
        "fill_value": 0,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }
    for number in range(100):
        (folder := root / f"w{number}").mkdir(parents=True, exist_ok=True)
        (folder / "zarr.json").write_text(json.dumps(array))
        for chunk in range(1000):
            with open(folder / f"{chunk}.0", "wb") as file:
                file.truncate(500 * 5000 * 4)
    (root / "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "group"}))
    return root


def native_terabyte(bench):
    """The same arrays and chunks, in shards of holes."""
    import ptreecli as pt
    from ptreecli.formats.writer import WriteOptions
    from ptreecli.formats.zarr.native.writer import ZarrWriter
    from ptreecli.storage.locate import locate

    root = bench.folder / "terabyte-native.zarr"
    if (root / "zarr.json").exists():
        return root
    options = WriteOptions(512 * MiB, chunk_size=500 * 5000 * 4)
    writer, results = ZarrWriter(pt.open(terabyte(bench)).contents, options), []
    for _, step in writer.steps:
        for part in step.parts:
            start, stop = part.window[0]
            file = root / str(part.path) / f"c/{start // step._layout.file[0]}/0"
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as opened:
                opened.truncate(step.writes)
            results.append((step.writes, [0] * ((stop - start) // 500)))
    writer.finish(locate(root), results)
    return root


def planning(bench, kind, source):
    # No disk here has a terabyte free, and that refusal comes after all of the planning.
    plan = f"{PTREE} convert {source} {bench.folder}/planned.zarr --dry-run 2>&1"
    commands = {
        "plan": f"{plan} | grep -E 'would write|needs 931'",
        "inspect": [PTREE, "inspect", source],
    }
    costs = bench.race(commands)
    job = f"plan 1 TB in 100,000 chunks: {kind}"
    bench.at_most(job, costs["plan"], costs["inspect"], "inspect", 10)
    bench.within(job, costs["plan"], 500 * MiB)


def resuming(bench):
    output, built = bench.folder / "resumed.zarr", bench.folder / ".resumed.zarr.ptree-tmp/new"
    command = [PTREE, "convert", inputs.native(bench), output, "--json"]

    def sizes(folder):
        return {f.relative_to(folder): f.stat().st_size for f in folder.rglob("*") if f.is_file()}

    remove(output)
    remove(built.parent)
    process = subprocess.Popen(command)
    while process.poll() is None and sum(sizes(built).values()) < GiB // 2:
        time.sleep(0.005)
    process.kill()
    process.wait()
    before = sizes(built)
    report = subprocess.run([*command, "--resume"], capture_output=True, check=True).stdout
    finished = sum(size for _, size in before.items() & sizes(output).items())
    remove(output)
    again = (finished - json.loads(report)["plan"]["resumed"]) / finished
    measured = (
        f"{again:.1%} of {finished / MiB:.0f} MiB in finished files is written again, "
        f"and {(sum(before.values()) - finished) / MiB:.0f} MiB in unfinished ones"
    )
    bench.row("resume 1 GiB, killed halfway", measured, "< 10%", again < 0.1)


def scheduling(bench):
    from ptreecli.engine.dask_client import DaskExecutor
    from ptreecli.engine.tasks import Task

    with servers.cluster() as client:
        executor, tasks = DaskExecutor(client), [Task(lambda *_: None, 1)] * 2000
        executor.run(tasks[:20])
        started = time.perf_counter()
        executor.run(tasks)
        each = (time.perf_counter() - started) / len(tasks)
    bench.row("a task that does nothing, on Dask", f"{each * 1000:.1f} ms", "≤ 20 ms", each <= 0.02)

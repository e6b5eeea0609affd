"""How large the HTML reports of large inputs are, and how soon they answer in Chromium."""

import shutil
import statistics
import subprocess
import time

from benchmarks import inputs
from benchmarks.harness import PTREE
from benchmarks.leaves_suite import experts

_RUN = """
import numpy, os, safetensors.numpy
os.mkdir(path)
random = numpy.random.default_rng(0)
for step in range(1000):
    weights = {f"layers.{n}.w": random.standard_normal(4, "float32") for n in range(80)}
    safetensors.numpy.save_file(weights, f"{path}/step_{step}.safetensors")
"""
_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def seconds(page, action):
    start = time.perf_counter()
    action()
    page.evaluate(_PAINTED)
    return time.perf_counter() - start


def measure(browser, file):
    """The time to open it, and that of its slowest answer."""
    page = browser.new_page()
    opening = seconds(page, lambda: (page.goto(file.as_uri()), page.wait_for_selector(".cards")))
    answers = [seconds(page, each.click) for each in page.locator("th button").all()[:3]]
    for box in page.locator("input").all():
        answers += [seconds(page, lambda b=box, t=text: b.fill(t)) for text in ("up", "7.mlp")]
    page.close()
    return opening, max(answers)


def run(bench):
    from playwright.sync_api import sync_playwright

    a, b = (experts(bench.folder / f"experts-{seed}.safetensors", seed) for seed in (0, 1))
    jobs = {
        "inspect --stats of 94,000 leaves": ["inspect", a, "--stats"],
        "diff of 94,000 leaves": ["diff", a, b],
        "log of 1,000 steps of 80 layers": ["log", inputs.made(bench.folder / "drifting", _RUN)],
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for job, arguments in jobs.items():
            with (file := bench.folder / "report.html").open("wb") as page:
                subprocess.run([PTREE, *arguments, "--report=html"], stdout=page)
            size = file.stat().st_size / 1e6
            bench.row(f"Page of {job}: size", f"{size:.1f} MB", "< 5 MB", size < 5)
            times = zip(*[measure(browser, file) for _ in range(bench.runs)], strict=True)
            opening, answer = map(statistics.median, times)
            measured = f"opens in {opening:.2f} s, answers in {answer:.2f} s"
            bench.row(f"Page of {job}", measured, "≤ 1 s", max(opening, answer) <= 1)

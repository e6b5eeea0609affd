"""The reports, as a browser and a Markdown renderer take them."""

import json
import os
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import ptreecli as pt
from ptreecli.cli.report import markdown
from tests.support import normal, saved

HOSTILE = "</script><img src=x onerror=alert(1)>|`[a](b)**"


def weights(scale=0.0):
    def layer(n):
        return {
            name: normal((8, 8), n) * (1 + scale * (n + 1)) for name in ("attn", "mlp", HOSTILE)
        }

    return {"embed": normal((64, 8)), "layers": {str(n): layer(n) for n in range(30)}}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name, scale in (("base", 0), ("tuned", 0.01)):
        tree = weights(scale)
        tree["embed"][0, 0] = 1000
        model = saved(folder / name, tree, format="safetensors", metadata={HOSTILE: HOSTILE})
        (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": HOSTILE + name}))
    for step in range(1, 6):
        tree = weights(0.01 * step)
        tree["layers"]["3"][HOSTILE][0, 0] = np.nan if step >= 4 else 0
        metrics = {"loss": 1 / step, HOSTILE: step}
        pt.save(folder / f"run/{step}", tree, metadata={"metrics": metrics})
    return {
        "inspect": ("inspect", folder / "base", "--stats"),
        "diff": ("diff", folder / "base", folder / "tuned"),
        "log": ("log", folder / "run"),
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the tests of pages need `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page, which must then log no error, ask for nothing and run nothing of a name's."""
    context, trouble = browser.new_context(offline=True), []

    def open_page(text):
        (file := tmp_path / "report.html").write_text(text)
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda asked: asked.url == file.as_uri() or trouble.append(asked.url))
        page.goto(file.as_uri())
        page.wait_for_selector("main:not([aria-busy])")
        return page

    yield open_page
    assert not any(page.locator("img").count() for page in context.pages)
    context.close()
    assert not trouble


@pytest.fixture
def page_of(ptree, samples, opened):
    return lambda name: opened(ptree(*samples[name], "--report=html", status=None).out)


def test_the_tree_folds_and_can_be_searched(page_of):
    page = page_of("inspect")
    assert not page.get_by_text("attn").count()
    page.locator("summary").nth(1).press("Enter")
    page.get_by_text("attn").wait_for()
    page.locator("summary").nth(1).click()
    assert not page.get_by_text("attn").is_visible()
    page.get_by_role("searchbox").fill("layers.12 onerror")
    assert page.locator(".leaf > .name").first.inner_text() == f"layers.12.{HOSTILE}"
    assert page.get_by_role("status").inner_text() == "1 of 91 leaves"


def test_one_outlier_shows_in_a_histogram(page_of):
    outlier = page_of("inspect").locator(".leaf rect").last
    assert outlier.text_content().endswith(": 1") and outlier.bounding_box()["height"] >= 3


def test_the_diff_sorts_and_its_heat_map_answers(page_of):
    page = page_of("diff")
    first_row = page.locator("tbody").last.locator("td").first
    assert first_row.inner_text().startswith("layers.29.")
    page.get_by_role("button", name="Relative L2").click()
    assert first_row.inner_text().startswith("layers.0.")
    cells = page.locator(".cells")
    cells.hover(position={"x": cells.bounding_box()["width"] * 24.5 / 30, "y": 30})
    assert page.get_by_role("status").inner_text() == "attn, layer 24: 0.2"
    cells.press("ArrowDown")
    assert page.get_by_role("status").inner_text() == "mlp, layer 24: 0.2"
    assert page.get_by_role("cell", name=HOSTILE + "tuned").is_visible()


def test_the_log_marks_where_the_run_diverged(page_of):
    page = page_of("log")
    assert "marks step 4" in page.locator("p.bad").inner_text()
    assert page.locator(".marked").count() == 4 and page.locator(".mark").count() == 1
    chart = page.get_by_role("img", name="loss")
    chart.hover(position={"x": chart.bounding_box()["width"] - 2, "y": 20})
    assert page.get_by_text("step 5: 0.2").is_visible()
    page.locator(".cells").focus()
    for key in ("End", *["ArrowDown"] * 4):
        page.keyboard.press(key)
    assert page.get_by_text("layers.3, step 5: nan").is_visible()


@pytest.mark.parametrize("name", ["inspect", "diff", "log"])
def test_a_page_fits_a_phone(page_of, name):
    page = page_of(name)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360


def test_an_equal_diff_and_a_quick_log_have_pages_too(ptree, samples, opened):
    base = samples["inspect"][1]
    assert opened(ptree("diff", base, base, "--report=html").out).get_by_text("equal").is_visible()
    quick = opened(ptree(*samples["log"], "--quick", "--report=html").out)
    assert quick.locator(".curve").count() == 2


@pytest.mark.parametrize("name", ["inspect", "diff", "log"])
def test_names_stay_text_in_markdown(ptree, samples, name):
    text = ptree(*samples[name], "--report=markdown", status=None).out
    tokens = [
        x
        for block in MarkdownIt("js-default", {"html": True}).parse(text)
        for x in block.children or ()
    ]
    assert any(HOSTILE in x.content.replace('\\"', '"') for x in tokens if x.type == "code_inline")
    assert not {"html_inline", "link_open", "image"} & {x.type for x in tokens}


def test_a_long_report_folds_and_fits_a_comment():
    name = "".join(chr(0x4E00 + n) for n in range(500))
    files = [dict.fromkeys(("file", "kind", "name", "first", "second"), name)] * 5000
    change = {"change": "shape", "first": name, "second": name}
    changes = [{"path": [f"{chr(0x4E00 + n)}{name}"], **change} for n in range(5000)]
    document = {"equal": False, "changes": changes, "files": files}
    text = markdown.summary("diff", "a", document)
    assert len(text) < 65_536 and text.partition("<details>")[0].count("\n") < 20


@pytest.mark.parametrize("name", ["inspect", "diff", "log"])
def test_a_report_reads_no_more_than_the_plain_command(ptree, samples, monkeypatch, name):
    from ptreecli.storage.local.store import _LocalReader

    read, counts = _LocalReader.scatter, []

    def counting(reader, offset, buffers):
        counts[-1].append(sum(map(len, buffers)))
        read(reader, offset, buffers)

    monkeypatch.setattr(_LocalReader, "scatter", counting)
    for options in ((), ("--report=html",), ("--report=markdown",)):
        counts.append([])
        ptree(*samples[name], *options, status=None)
    assert 0 < sum(counts[0]) == sum(counts[1]) == sum(counts[2])

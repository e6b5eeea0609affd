"""Makes the README's picture: the page of `ptree diff` for a real fine-tune. Needs `chromium`."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

BASE = "hf://distilbert/distilbert-base-uncased"
TUNED = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"

command = [sys.executable, "-m", "ptreecli", "diff", BASE, TUNED, "--report=html"]
html = subprocess.run(command, stdout=subprocess.PIPE).stdout.decode()
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1000, "height": 660})
    page.set_content(html)
    page.locator(".cells").hover()
    page.screenshot(path=Path(__file__).parent.parent / "docs/diff.png")

import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from shared_ops.outputs.cohort_page import write_cohort_page
from tests.helpers import load_json

NAME = '<script>a & "b" #1?%20é'


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.links = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def page(segmented, tmp_path):
    report = load_json(segmented / "ct" / "report.json")
    rows = [row | {"quality": 0.2} for row in report["structures"]]
    for name in ("ct", NAME):
        shutil.copytree(segmented / "ct", tmp_path / name)
    reports = [report, report | {"scan": NAME, "structures": rows}]
    write_cohort_page(tmp_path, reports, {"<i>.nii": "<u>truncated"})
    for file in ("volumes.csv", "failures.csv"):
        (tmp_path / file).touch()
    return tmp_path / "index.html"


def test_names_are_escaped_low_quality_comes_first_and_links_are_local(page):
    parser = PageParser(page.read_text(encoding="utf-8"))
    assert parser.texts.index(NAME) < parser.texts.index("ct")
    assert {"<i>.nii", "<u>truncated"} <= set(parser.texts)
    assert parser.tags.isdisjoint({"script", "i", "u"})
    assert "svg" in parser.tags
    assert all((page.parent / unquote(link)).is_file() for link in parser.links)


def test_scans_to_review_come_first_and_a_row_without_volume_is_counted(segmented, tmp_path):
    report = load_json(segmented / "ct" / "report.json")
    row = report["structures"][0] | {"status": "ok", "quality": 0.2}
    review = row | {"status": "review", "quality": 0.99}
    outside = row | {"status": "outside scan", "volume_ml": None, "quality": None}
    structures = {"a": [row], "b": [review, outside]}
    reports = [report | {"scan": name, "structures": rows} for name, rows in structures.items()]
    write_cohort_page(tmp_path, reports, {})
    text = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert text.index("<h3>b</h3>") < text.index("<h3>a</h3>")
    assert "2 segmented (1 to review)" in text
    assert "1 ok, 1 review, 1 outside scan" in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_loads_each_preview(page, tmp_path):
    probe = """<script>
    const getPreviewUrl = link => getComputedStyle(link).backgroundImage.slice(5, -2);
    for (const link of document.querySelectorAll("section a"))
        document.body.append(Object.assign(new Image(), {src: getPreviewUrl(link)}));
    onload = () => document.title = [...document.images].map(i => i.naturalWidth)</script>"""
    page.write_text(page.read_text(encoding="utf-8") + probe, encoding="utf-8")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--virtual-time-budget=3000"]
    dom = subprocess.check_output(["chromium", *options, page.as_uri()], text=True, timeout=120)
    assert re.search("<title>(.*)</title>", dom)[1] == "1440,1440"

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import escape, unescape

import pytest
from report_samples import at, covered_report, finding, full_report, hostile_report

from phantomgrad._report import html
from phantomgrad._report.model import Report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
MANY = tuple(finding(location=at("deep/" * 40 + "losses.py", line)) for line in range(1, 501))
REPORTS = {
    "none": Report(),
    "full": covered_report(),
    "many": replace(full_report(), findings=MANY),
    "hostile": hostile_report(),
}

# The report runs no script, so a page around it measures it in frames of each width.
PROBE = """<script>onload = () => {
  const facts = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
    all("details").forEach(details => details.open = true);
    const style = frame.contentWindow.getComputedStyle(page.querySelector(".pg"));
    facts[frame.name] = {
      title: page.querySelector("h1").innerText,
      text: page.body.innerText.slice(0, 5000),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      findings: all(".finding").length,
      images: all("img").map(image => image.naturalWidth),
      paper: style.backgroundColor,
      ink: style.color,
    };
  }
  document.body.textContent = JSON.stringify(facts);
}</script>"""


@pytest.fixture(scope="module", params=["light", "dark"])
def browser(request, tmp_path_factory):
    """The colour scheme, and what Chromium makes of each report at each width."""
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("browser")
    frames = (
        f'<iframe name="{name} {width}" width={width} '
        f'srcdoc="{escape(html.render(report))}"></iframe>'
        for name, report in REPORTS.items()
        for width in (340, 1400)
        # The long page is slow to lay out, so each scheme takes one of its widths.
        if name != "many" or (width == 340) == (request.param == "light")
    )
    page = folder / "frames.html"
    page.write_text(f'<!doctype html><meta charset="utf-8">{PROBE}{"".join(frames)}', "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags = [*flags.split(), "disable-component-update", "disable-sync", "dump-dom"]
    flags.append(f"user-data-dir={folder / 'profile'}")
    flags.append(f"blink-settings=preferredColorScheme={int(request.param == 'light')}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    arguments = [CHROMIUM, *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, timeout=300, check=True).stdout
    return request.param, json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


def test_every_finding_is_shown_and_no_page_scrolls_sideways(browser):
    for frame, facts in browser[1].items():
        assert facts["overflow"] == 0, frame
        assert facts["findings"] == len(REPORTS[frame.split()[0]].findings)
        assert all(facts["images"]), frame
    assert browser[1]["none 340"]["title"] == "No findings"
    assert "Found 500 errors" in [facts["title"] for facts in browser[1].values()]


def test_page_follows_the_colour_scheme(browser):
    scheme, pages = browser
    paper, ink = (int(re.findall(r"\d+", pages["full 1400"][key])[1]) for key in ("paper", "ink"))
    assert (paper - ink if scheme == "light" else ink - paper) > 150


def test_page_holds_every_part_of_a_run(browser):
    facts = browser[1]["full 1400"]
    for part in ("(C + u) - C", "audited in full", "0, yet it pushes", "a thread was not seen"):
        assert part in facts["text"]
    assert "Not proved at gradient: head.weight" in facts["text"]
    assert facts["images"] == [2] * 5


def test_markup_is_shown_as_text(browser):
    facts = browser[1]["hostile 1400"]
    assert r"<img src=x onerror=alert(1)></pre>\x1b[2J" in facts["text"]
    assert facts["images"] == [1] * 6


@pytest.mark.parametrize("name", ["full", "hostile"])
def test_page_loads_nothing_and_runs_nothing(name):
    page = html.render(REPORTS[name])
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="(.*?)"', page))
    assert not re.search(r"<script|<link|url\(|@import|<img src=x", page)
    assert page.replace("\n", "").isprintable()


def test_notebook_fragment_styles_only_itself():
    fragment = full_report()._repr_html_()
    sheet = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", fragment, re.S)[1])
    selectors = [part for rule in re.findall(r"([^{}]+)\{", sheet) for part in rule.split(",")]
    assert "Found 1 error" in fragment
    assert all(selector.strip().startswith((".pg", "@media")) for selector in selectors)

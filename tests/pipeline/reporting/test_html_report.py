"""Tests of report.html in a headless browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from sea_eval import run_audit
from tests.helpers.audits import build_attack_section, build_local_target, write_audit
from tests.helpers.emulators.server import rank_colours
from tests.helpers.emulators.services import HttpEmulator

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1"></script>'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        offline_arguments = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline_arguments)


@pytest.fixture
def page(browser, tmp_path, start_emulator):
    service = start_emulator(
        HttpEmulator(predict_labels=lambda *request: MARKUP + rank_colours(*request)[0])
    )
    targets = [build_local_target(max_rate=0.1), service.build_target_config(name=f"'{MARKUP}")]
    attacks = [
        build_attack_section(epsilon=7),
        build_attack_section(name="ens", epsilon=7, selection="fixed"),
    ]
    audit = write_audit(tmp_path, images=20, margin=14, attacks=attacks, targets=targets)
    (tmp_path / "photos/picture0000.png").rename(tmp_path / "photos/<b>猫.png")
    run_audit(audit)
    report = run_audit(audit)
    page = browser.new_page()
    page.report, page.requests = report, []
    page.on("request", lambda request: page.requests.append(request.url))
    page.goto(f"file://{report.folder}/report.html")
    return page


def test_report_is_self_contained_and_shows_verdict_rates_trend_and_images(page):
    assert page.locator("h1").inner_text() == page.report.summary
    assert page.locator(".rate").count() == len(page.report.results) == 7
    assert f"({page.report.results[0].changed}/20" in page.locator(".rate").first.inner_text()
    assert page.locator("svg .point").count() == 2 * 2 * 2
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [32] * 120
    assert [url[:5] for url in page.requests if not url.startswith("data:")] == ["file:"]
    text = page.inner_text("body")
    assert all(part in text for part in ("sea − ens", "SSIM", "does not prove robustness"))


def test_report_escapes_responses_and_file_names(page):
    assert page.title().startswith("shop")
    assert MARKUP in page.locator(".card").first.inner_text()
    assert "<b>猫.png" in page.inner_text("#cards")


def test_gallery_filters_by_target_and_outcome(page):
    page.select_option("#target", index=2)
    page.select_option("#outcome", "changed")
    name = page.report.targets[1].name
    changed_count = sum(page.report.result(name, arm).changed for arm in ("sea", "ens"))
    assert 0 < changed_count < 40
    assert (
        page.locator(".card:visible").count()
        == page.locator(".response:visible").count()
        == changed_count
    )


@pytest.mark.parametrize("width", [360, 1280])
def test_report_fits_viewport_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width

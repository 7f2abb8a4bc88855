"""The report and the served pages, in Chromium. With FLEET_PICTURES set to a folder, it keeps screenshots there."""

import json
import os
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import grown
from support import FLEETCTL, run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, site):
    """A test fails on any console error, and on any request but for the page itself."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    problems = []

    def check_request(request):
        is_ours = request.url.startswith((site.folder.as_uri(), site.url, "data:"))
        if not (is_ours and request.is_navigation_request()):
            problems.append(request.url)

    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("request", check_request)
    yield page
    page.close()
    assert problems == []


def show(page, url):
    """Opens a report, and waits until its script has drawn it."""
    page.goto(url)
    page.wait_for_selector("body[data-ready]", timeout=90_000)


def picture(page, name, whole=True):
    """Keeps a screenshot for a person to look at, if FLEET_PICTURES names a folder."""
    if folder := os.environ.get("FLEET_PICTURES"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=whole)


def faulty_report(reports):
    return json.loads((reports / "faulty.json").read_text())


def device_of(report, device_id):
    return next(device for device in report["devices"] if device["id"] == device_id)


def rendered(reports, name, report):
    """Makes a page of a report that a test has changed, and gives its path."""
    source = reports / f"{name}.json"
    file = reports / f"{name}.html"
    source.write_text(json.dumps(report))
    run(FLEETCTL, "report", "--from", source, "-o", file, status=10)
    return file


def test_a_sound_fleet_asks_for_nothing(page, reports):
    show(page, (reports / "sound.html").as_uri())
    expect(page.locator(".outcome")).to_contain_text("No fault found")
    expect(page.locator("#actions")).to_have_count(0)
    picture(page, "sound")


def test_a_faulty_fleet_says_what_to_pull_and_shows_where_the_errors_fell(page, reports):
    show(page, (reports / "faulty.html").as_uri())
    picture(page, "faulty")
    expect(page.locator("#actions tbody tr").first).to_contain_text("rack r1, slot 1, PCI 0000:1a:00.0")
    expect(page.locator("#map .fail")).to_have_text(["X", "X"])
    expect(page.locator("#cards")).to_contain_text("Wrong values at 1 address in the tested memory")
    page.click("#map a[title^='n03/gpu1']")
    card = page.locator("dialog")
    expect(card).to_contain_text("Wrong values came from SM 5")
    expect(card).to_contain_text("SIMULATED")
    expect(card.locator(".band")).to_have_count(3)
    assert card.locator("path.error").count() >= 3
    picture(page, "card", whole=False)
    page.keyboard.press("Escape")
    page.fill("#search", "RACK=r2")
    expect(page.locator(".node:visible")).to_have_count(1)
    page.uncheck("input[value=pass]")
    expect(page.locator("#matches")).to_have_text("1 of 6 devices")


def test_a_finding_is_told_once_and_its_evidence_unfolds(page, reports):
    finding = faulty_report(reports)["findings"][0]
    show(page, (reports / "faulty.html").as_uri())
    text = page.locator("main").inner_text()
    assert text.count(finding["summary"]) == 1
    assert text.count(finding["next_step"]) == 1
    replay = page.locator("#finding-1 code", has_text=finding["replay"])
    expect(replay).to_be_hidden()
    page.click("#finding-1 >> text=Evidence")
    expect(replay).to_be_visible()


def test_a_slow_card_has_a_chart_of_its_speed_and_its_command_is_code(page, reports):
    report = faulty_report(reports)
    device_of(report, "n02/gpu0")["speeds"] = {"memory_gb_per_s": {"measured": 217, "rated": 484, "peers": 434}}
    for finding in report["findings"]:
        finding["next_step"] = "Run `nvidia-smi -q -d CLOCK` on it."
    show(page, rendered(reports, "slow", report).as_uri() + "#device=n02/gpu0")

    chart = page.locator("dialog figure", has_text="Speed, against the median")
    expect(chart).to_contain_text("50% (217 GB/s)")
    bar = chart.locator("rect.speed").bounding_box()
    median = chart.locator("path.median").bounding_box()
    assert bar["width"] / (median["x"] - bar["x"]) == pytest.approx(0.5, abs=0.05)

    expect(page.locator("dialog code")).to_have_text("nvidia-smi -q -d CLOCK")
    assert "`" not in page.locator("main").inner_text()


def test_sm_numbers_of_three_digits_stay_inside_their_cells(page, reports):
    report = faulty_report(reports)
    device_of(report, "n03/gpu1")["coverage"]["units"] = 132
    show(page, rendered(reports, "many-sms", report).as_uri() + "#device=n03/gpu1")
    picture(page, "many-sms", whole=False)

    chart = page.locator("dialog figure", has_text="came from SM 5")
    expect(chart.locator("text").last).to_have_text("131")
    number = chart.locator("text").last.bounding_box()
    cell = chart.locator("rect").last.bounding_box()
    assert number["width"] < 0.8 * cell["width"]


def test_it_prints_and_fits_a_phone(page, reports):
    show(page, (reports / "faulty.html").as_uri())
    pdf = page.pdf(format="A4", margin={"top": "1cm", "left": "1cm", "right": "1cm", "bottom": "1cm"})
    assert 1 <= pdf.count(b"/Type /Page\n") <= 3
    if folder := os.environ.get("FLEET_PICTURES"):
        with open(f"{folder}/faulty.pdf", "wb") as file:
            file.write(pdf)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_rates_have_their_intervals(page, reports):
    show(page, (reports / "analyze.html").as_uri())
    expect(page.locator("#rates article").first).to_contain_text("which the failures follow")
    expect(page.locator("#rates .interval").first).to_be_visible()
    picture(page, "rates")


def days_covered(lane, mark):
    """The days of the month at which a mark on a row of the timeline starts and ends."""
    plot = lane.locator(".plot").bounding_box()
    box = lane.locator(mark).bounding_box()
    return [30 * (x - plot["x"]) / plot["width"] for x in (box["x"], box["x"] + box["width"])]


@pytest.mark.parametrize("width", [1280, 390])
def test_the_timeline_shows_an_onset_a_repair_and_an_outage_without_javascript(browser, reports, width):
    with browser.new_context(java_script_enabled=False, viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        page.goto((reports / "month.html").as_uri())
        picture(page, f"month-{width}")
        lanes = page.locator("#timeline .lane")
        assert days_covered(lanes.filter(has_text="n3"), ".present") == pytest.approx([20, 30], abs=1)
        assert days_covered(lanes.filter(has_text="n5"), ".past") == pytest.approx([0, 10], abs=1)
        assert days_covered(lanes.first, ".outage") == pytest.approx([15, 15], abs=1)
        expect(page.get_by_role("img", name="Past fault: 2026-03-01")).to_be_visible()

        labels = [label.bounding_box() for label in page.locator(".axis span:visible").all()]
        assert len(labels) >= 3
        assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(labels))
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_dark_screen_gets_a_dark_page_and_a_light_print(page, reports):
    page.emulate_media(color_scheme="dark")
    show(page, (reports / "faulty.html").as_uri())
    picture(page, "faulty-dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 29)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_hostile_text_in_an_analysis_stays_text(page, reports):
    show(page, (reports / "hostile-month.html").as_uri())
    for section in ["#actions", "#watch-list", "#past-faults", "#timeline", "#readings"]:
        expect(page.locator(section)).to_contain_text("<img src=//x.invalid/a onerror=alert(1)>")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_hostile_text_stays_text(page, reports):
    show(page, (reports / "hostile.html").as_uri())
    page.locator("#map .fail").first.click()
    expect(page.locator("dialog")).to_contain_text("<img src=//x.invalid/a onerror=alert(1)></script>")
    expect(page.locator("img")).to_have_count(0)
    # Our data and our script.
    expect(page.locator("script")).to_have_count(2)


def test_ten_thousand_cards_stay_small_and_start_with_what_to_pull(page, reports):
    file = rendered(reports, "large", grown(faulty_report(reports), nodes=1250, bad_every=200))
    print(f"{file.stat().st_size / 2**20:.1f} MiB")
    assert file.stat().st_size < 15 << 20
    show(page, file.as_uri())
    expect(page.locator("#actions tbody tr")).to_have_count(7)
    expect(page.locator("#actions tbody tr").last).to_be_in_viewport(ratio=0.5)
    picture(page, "large-first-screen", whole=False)
    page.locator("#filters").evaluate("filters => filters.scrollIntoView()")
    picture(page, "large-map", whole=False)
    page.fill("#search", "gpu1207/gpu3")
    expect(page.locator("#matches")).to_have_text("1 of 10000 devices")


def test_the_served_pages_lead_from_the_fleet_to_a_cards_history_and_its_run(page, site):
    show(page, site.url)
    picture(page, "served-fleet")
    page.click("#actions >> text=n02/gpu0")
    page.click("dialog >> text=History")
    expect(page.locator("tbody tr").first).to_contain_text("memory-stuck-bit")
    expect(page.locator("#simulated")).to_be_visible()
    picture(page, "served-history")
    page.click("#events >> text=Run 2")
    expect(page.locator("dialog")).to_contain_text("Temperature, C")


def test_a_live_run_becomes_its_report(page, site):
    site.fleetctl("burn-in", "--nodes", "n01", "--devices", "gpu", "--duration", "10m", "--detach")
    page.goto(f"{site.url}/runs")
    page.click("text=Run 3")
    expect(page.locator("tbody")).to_contain_text("n01/gpu1", timeout=30_000)
    picture(page, "served-live")
    site.fleetctl("cancel", "3")
    expect(page.locator(".outcome")).to_contain_text("2 untested", timeout=30_000)

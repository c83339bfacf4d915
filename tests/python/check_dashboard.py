"""Tests the dashboard in Chromium. Usage: check_dashboard.py BROWSER URL demo|hotel|login"""

import csv
import re
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qs

from playwright.sync_api import Locator, Page, expect, sync_playwright

VIEWS = ["Overview", "Fleet", "Timeline", "Insight", "Sources", "Reports"]
MARKUP_SERIES = "x/<b>bold/<a href=x>%{y}"
MARKUP_PAYLOAD = "<img src=x onerror=alert(1)>"
HOUR_MS = 3_600_000


def wait_for_render(page: Page) -> None:
    """Waits until the view has rendered the current URL without an error."""
    expect(page.locator("main")).to_have_attribute("data-address", page.evaluate("location.hash"))
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#problem")).to_be_hidden()


def click_and_wait(page: Page, role: str, name: str) -> None:
    page.get_by_role(role, name=name, exact=True).first.click()
    wait_for_render(page)


def get_url_parameters(page: Page) -> dict[str, list[str]]:
    return parse_qs(page.evaluate("location.hash").partition("?")[2])


def get_zoomed_range(page: Page) -> tuple[int, int]:
    return int(get_url_parameters(page)["from"][0]), int(get_url_parameters(page)["to"][0])


def get_plot_coordinates(plot: Locator, width_fraction: float) -> tuple[float, float]:
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + box["width"] * width_fraction, box["y"] + box["height"] / 2


def drag_across_plot(page: Page, plot: Locator, start: float, end: float) -> None:
    page.mouse.move(*get_plot_coordinates(plot, start))
    page.mouse.down()
    page.mouse.move(*get_plot_coordinates(plot, end), steps=3)
    page.mouse.up()
    wait_for_render(page)


def download_csv_rows(page: Page) -> list[dict[str, str]]:
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    return list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))


def check_overview_shows_live_readings(page: Page) -> None:
    desks_card = page.get_by_role("article").filter(has_text="desks")
    expect(desks_card).to_contain_text(re.compile(r"Live.*temperature.*\d °C"))
    expect(desks_card.locator(".sparkline path")).to_have_attribute("d", re.compile("L"))
    sound_value = page.get_by_role("link", name="sound intensity").locator("strong")
    expect(sound_value).not_to_have_text(sound_value.text_content())
    page.get_by_label("Search").fill("fridge")
    expect(page.get_by_role("article")).to_have_count(1)


def check_timeline_zooms_from_a_month_to_single_samples(page: Page) -> None:
    click_and_wait(page, "link", "Timeline")
    sound_plot = page.get_by_role("img", name="sound intensity: from")
    expect(page.get_by_role("img", name="kitchen · coffee machine")).to_be_visible()
    click_and_wait(page, "button", "24h")
    day_bins = [
        row for row in download_csv_rows(page) if row["series"].endswith("sound_intensity") and row["max"]
    ]
    assert {row["kind"] for row in day_bins} == {"bin"}
    click_and_wait(page, "button", "30d")
    month_bins = [
        row for row in download_csv_rows(page) if row["series"].endswith("sound_intensity") and row["max"]
    ]
    assert max(float(row["max"]) for row in month_bins) >= max(float(row["max"]) for row in day_bins)

    click_and_wait(page, "button", "24h")
    drag_across_plot(page, sound_plot, 0.5, 0.6)
    start, end = get_zoomed_range(page)
    assert 11 < (page.evaluate("Date.now()") - start) / HOUR_MS < 14 and 2 < (end - start) / HOUR_MS < 3
    for _ in range(3):
        drag_across_plot(page, sound_plot, 0.5, 0.6)
    page.reload()
    wait_for_render(page)
    expect(page.locator(".row", has=sound_plot)).to_contain_text("Every sample")
    page.mouse.move(*get_plot_coordinates(sound_plot, 0.5))
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile(r"at \d\d:\d\d:\d\d\.\d{3}"))

    start, end = get_zoomed_range(page)
    name = "demo/kitchen_door/sound_intensity"
    stored_samples = page.evaluate(
        "url => fetch(url).then(response => response.json())",
        f"api/v1/samples?series={name}&from={start}&to={end}",
    )
    rows = [row for row in download_csv_rows(page) if row["series"] == name]
    assert [float(row["value"]) for row in rows][-len(stored_samples["value"]) :] == stored_samples["value"]

    page.get_by_role("group", name="Chart").press("-")
    wait_for_render(page)
    zoomed_out_range = get_zoomed_range(page)
    assert zoomed_out_range[1] - zoomed_out_range[0] == 2 * (end - start)
    page.go_back()
    wait_for_render(page)
    assert get_zoomed_range(page) == (start, end)
    page.mouse.dblclick(*get_plot_coordinates(sound_plot, 0.5))
    expect(page.get_by_role("status")).to_have_text("Live")


def check_times_use_the_browser_time_zone(page: Page, url: str) -> None:
    page.goto(f"{url}#/timeline?from=0&to={HOUR_MS}")
    expect(page.get_by_role("heading", name=re.compile(r"1970.*05:30.*06:30"))).to_be_visible()


def check_insight_and_reports_show_results(page: Page) -> None:
    click_and_wait(page, "link", "Insight")
    expect(page.get_by_title("hallway · motion and kitchen door · sound intensity")).to_have_text(
        re.compile(r"^−?[01]\.\d\d$")
    )
    expect(page.get_by_role("table", name="Weekday by hour").locator("tbody td")).to_have_count(7 * 24)
    expect(page.get_by_text("Advised")).to_be_visible()

    click_and_wait(page, "link", "Reports")
    page.get_by_label("Series pattern").fill("demo/*/temperature")
    page.get_by_label("Period").select_option("this-week")
    page.get_by_label("Upper limit").fill("5")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name="demo/desks/temperature")).to_contain_text("Outside")
    assert "demo/desks/temperature" in download_csv_rows(page)[0].values()
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Open printable page").click()
    expect(popup.value.locator("body")).to_contain_text("demo/desks/temperature")
    popup.value.close()


def check_markup_is_escaped(page: Page, url: str) -> None:
    page.goto(f"{url}#/overview?site=x")
    page.get_by_role("link", name="<a href=x>%{y}").click()
    wait_for_render(page)
    assert get_url_parameters(page)["series"] == [MARKUP_SERIES]
    page.mouse.move(*get_plot_coordinates(page.get_by_role("img", name="<a href=x>%{y}"), 0.9))
    expect(page.get_by_role("tooltip")).to_contain_text("<b>bold · <a href=x>%{y}")
    page.get_by_role("button", name="Series").click()
    expect(page.get_by_role("dialog").get_by_label(MARKUP_SERIES)).to_be_checked()
    page.get_by_role("dialog").get_by_label("demo/hallway/motion").check()
    click_and_wait(page, "button", "Apply")
    expect(page.get_by_role("img", name="demo · hallway · motion")).to_be_visible()
    assert page.locator("a[href=x]").count() == 0


def check_connection_loss_and_recovery_are_shown(page: Page) -> None:
    click_and_wait(page, "link", "Overview")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("Tidemill does not answer. What you see is from")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_hidden()


def check_views_fit_a_mobile_viewport(page: Page) -> None:
    page.set_viewport_size({"width": 360, "height": 740})
    click_and_wait(page, "button", "Dark theme")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    for view in VIEWS:
        click_and_wait(page, "link", view)
        expect(page).to_have_title(f"{view} · Tidemill")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view


def run_demo_scenario(page: Page, url: str) -> None:
    """Requires `tidemill demo`, and a reading of MARKUP_SERIES."""
    page.goto(url)
    check_overview_shows_live_readings(page)
    check_timeline_zooms_from_a_month_to_single_samples(page)
    check_times_use_the_browser_time_zone(page, url)
    check_insight_and_reports_show_results(page)
    check_markup_is_escaped(page, url)
    check_connection_loss_and_recovery_are_shown(page)
    check_views_fit_a_mobile_viewport(page)


def run_hotel_scenario(page: Page, url: str) -> None:
    """Requires one hour of history and live readings of 1,000 rooms, an alert rule "Too warm" with
    `above = 79`, and a rejected message with MARKUP_PAYLOAD."""
    page.goto(url)
    expect(page.get_by_role("link", name="Devices 1,000")).to_be_visible()
    expect(page.get_by_role("article")).to_have_count(60)
    click_and_wait(page, "link", "Show more")
    expect(page.get_by_role("article")).to_have_count(180)
    page.get_by_label("floor").select_option("3")
    expect(page.get_by_role("article")).to_have_count(50)
    page.get_by_label("Search").fill("317")
    expect(page.get_by_role("article")).to_have_text([re.compile(r"^317.*°F")])

    page.goto(url)
    page.get_by_role("list", name="Firing alerts").get_by_role("link").first.click()
    expect(page.get_by_role("img", name="Too warm")).to_be_visible()

    click_and_wait(page, "link", "Fleet")
    heat_map = page.get_by_role("img", name="Heat map of 1,000 devices")
    page.get_by_label("Upper limit").fill("79")
    page.keyboard.press("Enter")
    wait_for_render(page)
    drag_across_plot(page, heat_map, 0.3, 0.7)
    start, end = get_zoomed_range(page)
    anomalies = page.evaluate(
        "url => fetch(url).then(response => response.json())",
        f"api/v1/anomalies?match=hotel&above=79&from={start}&to={end}",
    )
    anomalous_count = sum(room["bins"] > 0 for room in anomalies)
    assert 0 < anomalous_count < 100, anomalous_count
    expect(page.locator(".tile", has_text="Out of range")).to_have_text(f"Out of range {anomalous_count}")
    expect(page.get_by_role("group", name="Out of range").get_by_role("link")).to_have_count(anomalous_count)
    page.mouse.click(*get_plot_coordinates(heat_map, 0.5))
    expect(page.get_by_role("img", name="temperature (°F): from")).to_be_visible()

    click_and_wait(page, "link", "Sources")
    expect(page.get_by_text("Both kinds of writer are running")).to_be_visible()
    expect(page.get_by_text("The store takes")).to_be_visible()
    expect(page.get_by_role("row", name="gateway/")).to_contain_text("Online")
    expect(page.locator(".rejects pre")).to_have_text(MARKUP_PAYLOAD)
    assert page.locator("main img").count() == 0
    check_views_fit_a_mobile_viewport(page)


def run_login_scenario(page: Page, url: str) -> None:
    """Requires an empty installation with the user `viewer`."""
    page.goto(url)
    for password, expected_text in [
        ("wrong", "the name or the password is wrong"),
        ("viewer-secret", "No readings yet"),
    ]:
        page.get_by_label("Name").fill("viewer")
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        expect(page.get_by_text(expected_text)).to_be_visible()
    expect(page.get_by_text("mosquitto_pub -t tidemill/in/")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Log out viewer").click()
    expect(page.get_by_label("Password")).to_be_visible()


# Each scenario, and the console errors that the browser logs for the failures that it causes on purpose.
SCENARIOS: dict[str, tuple[Callable[[Page, str], None], list[str]]] = {
    "demo": (run_demo_scenario, ["ERR_INTERNET_DISCONNECTED"]),
    "hotel": (run_hotel_scenario, []),
    "login": (run_login_scenario, ["401"]),
}


def main(browser_path: str, url: str, scenario_name: str) -> None:
    run_scenario, expected_errors = SCENARIOS[scenario_name]
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        browser = playwright.chromium.launch(executable_path=browser_path)
        page = browser.new_page(timezone_id="Asia/Kathmandu", locale="en-US")
        page.set_default_timeout(60_000)
        errors: list[str] = []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(error.message))
        run_scenario(page, url)
        assert [error for error in errors if not any(text in error for text in expected_errors)] == [], errors
        print("all checks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])

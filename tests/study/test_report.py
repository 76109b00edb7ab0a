"""Test the CSV export, and the HTML report as Chromium renders it."""

import csv
import io

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.browser.chromium import CHROMIUM, launch_chromium
from fyolo.study.csv_export import render_csv
from fyolo.study.markup import render_tag
from fyolo.study.report import render_report
from tests.study.factories import make_results

NAME_WITH_MARKUP = '=<img src=x onerror="document.title=1">,\né' + "long" * 20
RESULTS = make_results(
    ("a", "native", 5, 30),
    ("a", "litert", "<b>No kernel</b>.", 30),
    (NAME_WITH_MARKUP, "native", 50, 55),
    (NAME_WITH_MARKUP, "litert", 70, 55),
    ("c", "native", 500, 70),
    ("c", "litert", 900, 70),
)


def test_render_tag_escapes_text_and_attributes_exactly_once():
    text, escaped = "<b>&\"'{0}", "&lt;b&gt;&amp;&#34;&#39;{0}"
    element = render_tag("p.a.b", text, [render_tag("i", text)], aria_label=text)
    assert element == f'<p aria-label="{escaped}" class="a b">{escaped}<i>{escaped}</i></p>'


def test_csv_has_all_cells_and_escapes_formulas():
    rows = list(csv.DictReader(io.StringIO(render_csv(RESULTS).decode(), newline="")))
    assert rows[2]["architecture"] == f"'{NAME_WITH_MARKUP}"
    assert [row["pareto"] + row["within_budget"] for row in rows] == ["11", "", "11", "00", "10", "00"]
    assert (rows[1]["median_ms"], rows[1]["map50_voc07"], rows[1]["note"]) == ("", "0.3000", "<b>No kernel</b>.")
    bounds = [float(rows[0][f"map50_all_point_{bound}"]) for bound in ("low", "high")]
    assert bounds == pytest.approx([0.2, 0.4], abs=0.02)


@pytest.mark.parametrize("score", [0, 100])
def test_axes_are_valid_for_a_single_point_with_zero_variance(score):
    results = make_results(("a", "native", 50, score))
    results.training_results["a-224"].scores["native fp32"]["map50_all_point"].resampled = [score / 100] * 9
    assert f'cx="50.00%" cy="{100 - score}.00%"' in render_report(results).decode()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_report_layout_at_desktop_and_phone_widths(tmp_path):
    (path := tmp_path / "report.html").write_bytes(render_report(RESULTS))
    with sync_playwright() as playwright, launch_chromium(playwright) as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and not page.locator("img, b, script").count()
        assert page.locator(".headline").text_content() == f"Use {NAME_WITH_MARKUP} at 224 on native fp32."
        assert page.locator(".missing li").inner_text() == "<b>No kernel</b>.\nlitert fp32; a at 224"

        def get_centers(selector):
            boxes = (element.bounding_box() for element in page.locator(selector).all())
            return [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes]

        for width in (1200, 340):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            (left, low), (middle, middle_y), (right, high) = get_centers(".highlighted circle")
            assert 0 < left < right < width and right - left > width / 2
            assert middle == pytest.approx((left + right) / 2, abs=1)  # 5, 50 and 500 on a log scale
            assert middle == pytest.approx(get_centers("line.budget")[0][0], abs=1)
            assert (low - middle_y) / (low - high) == pytest.approx((55 - 30) / (70 - 30), abs=0.01)
            assert get_centers("text.y-tick >> text='30'")[0][1] == pytest.approx(low, abs=2)
            assert get_centers("text.x-tick >> text='100'")[0][0] == pytest.approx(
                middle + (right - middle) * 0.301, abs=2
            )

"""The page in a real browser."""

import shutil

import pytest

from tests.test_report.support import Pipeline, batch, pipeline_options, trainer_of

NAME = "</title></code><b id='mine'>größe & \"名前\" " + "long" * 40


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    options = pipeline_options().modelName(NAME)
    options.Popart.setEngineOptions({NAME: NAME})
    trainer = trainer_of(Pipeline(NAME), options)
    trainer(*batch())
    path = trainer.report(tmp_path_factory.mktemp("report"), calls=1)
    trainer(*batch())
    return path


@pytest.fixture(params=[1200, 375], ids=["desktop", "phone"])
def page(browser, report, request):
    tab, requests, messages = (
        browser.new_page(viewport={"width": request.param, "height": 800}),
        [],
        [],
    )
    tab.on("request", lambda sent: requests.append(sent.url))
    tab.on("console", lambda message: messages.append(message.text))
    tab.goto(report.as_uri())
    yield tab
    tab.close()
    assert (requests, messages) == ([report.as_uri()], [])


def test_names_stay_text(page):
    assert page.title() == f"{NAME}: Tremula report"
    assert page.inner_text("h1") == NAME
    assert page.locator("#hints code").all_inner_texts()[-2:] == [NAME, NAME]
    assert f"layers.{NAME}.weight" in page.locator("#memory code").all_inner_texts()
    assert page.locator("#mine, script").count() == 0


def test_it_fits_the_window_and_its_controls_work(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    titles = page.locator("h2").all_inner_texts()
    assert page.locator("nav a").all_inner_texts() == titles and len(titles) == 8
    page.click("nav >> text=Graphs")
    assert page.evaluate("document.querySelector(':target').id") == "graphs"
    assert not page.locator("pre").first.is_visible()
    page.click("text=The model, as captured")
    assert "aten.tanh" in page.locator("#graphs pre").first.inner_text()
    page.get_by_text("The schedule", exact=True).click()
    assert "for round in range(" in page.locator("#timeline pre").inner_text()


def test_the_schedule_is_drawn_in_order(page):
    first, second = page.locator(".lanes").last.locator(".lane").all()
    forward, backward, middle = (
        [box.bounding_box() for box in boxes.all()]
        for boxes in (first.locator(".forward"), first.locator(".backward"), second.locator("b"))
    )
    assert len(forward) == len(backward) == len(middle) == 4
    for before, during, after in zip(forward, middle, backward, strict=True):
        assert before["x"] + before["width"] <= during["x"] + 1
        assert during["x"] + during["width"] <= after["x"] + 1 and during["width"] > 10

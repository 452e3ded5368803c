"""Samples and their sliders."""

from PIL import Image
from playwright.sync_api import expect

from tests.dashboard.people import person, queue


def test_a_slider_follows_the_newest_sample_until_it_is_moved(page, sign_in, write_job):
    server = sign_in("--no-scheduler")
    run = queue(write_job(), person("owner", "staff")).runs.get()

    def log(step):
        for name in ("said", "seen"):
            (run.files_folder / "samples" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (step, step)).save(run.files_folder / f"samples/seen/{step}.png")
        (run.files_folder / f"samples/said/{step}.txt").write_text(f"<img src=x> at {step}")

    log(9), log(10)
    page.goto(f"{server.url}/runs/{run}/")
    text, image = page.locator("[label=said] pre"), page.locator("[label=seen] img")
    expect(text).to_have_text("<img src=x> at 10")
    page.get_by_label("step of seen").fill("0")
    expect(image).to_have_js_property("naturalWidth", 9)

    log(11)
    expect(text).to_have_text("<img src=x> at 11")
    expect(page.get_by_label("step of seen")).to_have_attribute("max", "2")
    expect(page.locator("[label=seen] a")).to_have_text("step 9")

from playwright.sync_api import expect

from scheduler_app.models import Experiment
from tests.dashboard.people import PASSWORD, person


def test_sign_in_with_a_password_and_submit_from_the_api_reference(serve, page, write_job):
    person("staff", "staff")
    server = serve("--no-scheduler")
    page.goto(f"{server.url}/api/docs")
    page.get_by_label("Username").fill("staff")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()

    page.get_by_text("Submit", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("input[type=file]").set_input_files(write_job())
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("PENDING")
    assert Experiment.objects.get().owner.username == "staff"

    page.goto(f"{server.url}/admin/auth/user/add/")
    expect(page.get_by_label("Viewer: looks at everything")).to_be_checked()

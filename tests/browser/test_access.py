from playwright.sync_api import expect

from scheduler_app.models import Experiment
from tests.dashboard.people import PASSWORD


def test_set_a_password_sign_in_and_submit_from_the_api_reference(sign_in, page, write_job):
    server = sign_in("--no-scheduler")
    page.goto(f"{server.url}/accounts/password/")
    page.get_by_label("New password", exact=True).fill(PASSWORD)
    page.get_by_label("New password confirmation").fill(PASSWORD)
    page.get_by_role("button", name="Save password").click()
    expect(page.get_by_text("Password saved")).to_be_visible()
    page.locator("summary", has_text="admin").click()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()

    page.goto(f"{server.url}/api/docs")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()

    page.get_by_text("Submit", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("input[type=file]").set_input_files(write_job())
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("PENDING")
    assert Experiment.objects.get().owner.username == "admin"

    page.goto(f"{server.url}/admin/auth/user/add/")
    expect(page.get_by_label("Viewer: looks at everything")).to_be_checked()

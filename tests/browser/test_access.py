from playwright.sync_api import expect

from dashboard.accounts.models import Token
from scheduler_app.models import Experiment
from tests.dashboard.people import PASSWORD
from tests.support import run_command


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
    page.locator("input[type=file]").first.set_input_files(write_job())
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("PENDING")
    assert Experiment.objects.get().owner.username == "admin"

    page.goto(f"{server.url}/admin/auth/user/add/")
    expect(page.get_by_label("Viewer: looks at everything")).to_be_checked()


def test_the_commands_link_opens_this_server_and_a_reload_makes_no_second_token(serve, page):
    server = serve("--no-scheduler")
    link = run_command("token", "--link").stdout.strip()
    assert link.startswith(f"{server.url}/")
    page.goto(link)
    page.goto(f"{server.url}/accounts/tokens/")

    for count in (1, 2):  # a second one of the same name is made when it is asked for
        page.get_by_label("Name").fill("CI")
        page.get_by_role("button", name="New token").click()
        expect(page.locator("#new-token")).to_be_visible()
        page.reload()
        expect(page.locator("#messages")).to_contain_text("is made already")
        assert Token.objects.count() == count

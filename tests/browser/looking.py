"""Reading what a page shows."""

from playwright.sync_api import expect


def drawn(page, selector):
    """The traces of the figure in `selector`, once Plotly has drawn some."""
    holder = page.locator(selector)
    holder.scroll_into_view_if_needed()
    expect(holder.locator(".trace").first).to_be_attached()
    return holder.locator(".js-plotly-plot").evaluate("plot => plot.data")


def curve(page, name):
    return drawn(page, f"figure[data-key='{name}']")


def logged(page, run):
    """The sequence numbers in the event log, once it has reached the run's last."""
    run.refresh_from_db()
    expect(page.locator(f"[data-seq='{run.last_seq}']")).to_be_attached()
    return page.locator("[data-seq]").evaluate_all("lines => lines.map(line => Number(line.dataset.seq))")


def expect_state(page, state):
    expect(page.locator("#state")).to_contain_text(state)

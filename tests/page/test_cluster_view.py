"""The operator's view, in Chromium."""

import re

from playwright.sync_api import expect

from tests.page.stage import model, status, worker
from tokenloom.protocol.status import TenantStatus, TenantUsage

TEAM = TenantStatus(
    "team",
    tokens_per_minute=6000,
    remaining_tokens=1500,
    models=["alpha"],
    refusals={"tokens": 3},
    usage=[TenantUsage("alpha", requests=12, prompt_tokens=800, cached_tokens=200)],
)


def row(page, section, name):
    return page.locator(f"#{section} tr", has=page.get_by_role("rowheader", name=name))


def test_an_operator_sees_models_workers_and_tenants_and_a_tenant_no_workers(stage, page):
    page.set_viewport_size({"width": 360, "height": 640})
    stage.status = status(
        model("alpha", is_on_demand=True, idle_seconds=300),
        model("beta", "failed", problem="no memory"),
        model("bert", task="embed", dimensions=384, embedded_inputs=7),
        workers=[worker("one", ailment="slow", is_set_aside=True)],
        tenants=[TEAM],
        reload_problem="line 3 is wrong",
    )
    stage.open("#cluster")
    expect(row(page, "models", "alpha")).to_contain_text("on demand · idle for 5 min")
    expect(row(page, "models", "beta")).to_contain_text("failedno memory")
    expect(row(page, "models", "bert")).to_contain_text(re.compile("384 dimensions.*7 inputs"))
    expect(row(page, "workers", "one")).to_contain_text("slowset aside")
    expect(row(page, "tenants", "team")).to_contain_text(
        re.compile("may use alpha.*1,500 / 6,000.*25% cached.*tokens 3")
    )
    expect(page.get_by_text("changed nothing: line 3 is wrong")).to_be_visible()
    assert page.locator("#cluster-view").evaluate("node => node.scrollWidth === node.clientWidth")

    stage.status = status(model("alpha", "cold"), tenants=[TEAM], viewer="team", is_operator=False)
    stage.poll()
    expect(page.locator("#workers")).to_be_hidden()
    expect(page.locator("#models tbody tr")).to_have_count(1)
    expect(page.get_by_role("banner")).to_contain_text(re.compile("team.*idle", re.DOTALL))


def test_a_name_stays_selected_while_the_table_changes(stage, page):
    stage.status = status(model("alpha"), workers=[worker("first"), worker("second")])
    stage.open("#cluster")
    page.get_by_text("second", exact=True).dblclick()
    workers = [worker("new"), worker("second", generated_tokens=1234)]
    stage.status = status(model("alpha"), workers=workers)
    stage.poll()
    expect(row(page, "workers", "second")).to_contain_text("1,234")
    assert page.evaluate("getSelection().toString().trim()") == "second"


def test_an_outage_makes_figures_stale_and_leaves_a_gap(stage, page):
    def after(seconds, tokens):
        alpha = model("alpha", generated_tokens=tokens or 0)
        alpha.latencies.first_token.observe(0.12, tokens or 0)
        stage.status = None if tokens is None else status(alpha)
        page.clock.set_system_time(seconds)
        stage.poll()

    page.clock.install(time=0)
    page.clock.pause_at(1000)
    stage.open("#cluster")
    now, line = page.locator("#throughput b"), page.locator("#throughput path")
    after(1002, 100)
    expect(now).to_have_text("now 50")
    expect(page.locator("#first-token b").first).to_have_text("p50 125")

    after(1003, None)
    expect(page.get_by_role("status")).to_have_text("unreachable")
    assert not re.search(r"now \d|p50 \d", page.locator("#plots").inner_text())
    after(1032, None)
    expect(page.locator("#stale-notice")).to_contain_text(re.compile("stale.* 30 s ago"))
    expect(row(page, "models", "alpha")).to_contain_text("was ready")

    after(1032, 5000)
    expect(page.get_by_role("status")).to_have_text("ready")
    after(1034, 5040)
    expect(now).to_have_text("now 20")  # and nothing of what was made during the outage
    before, since = map(float, re.findall(r"M([\d.]+)", line.get_attribute("d")))
    axis = page.locator("#throughput line").first
    width = float(axis.get_attribute("x2")) - float(axis.get_attribute("x1"))
    assert round(60 * (since - before) / width) == 32
    gap = page.locator("#throughput .gap")
    assert round(60 * float(gap.get_attribute("width")) / width) == 30

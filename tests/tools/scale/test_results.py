import base64
import contextlib
import json
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from kvtier.core.errors import SetupError
from kvtier_tools.bench.replay.player import Played
from kvtier_tools.scale import job
from kvtier_tools.scale.plan import Run, ScalePlan, Service, Traffic
from kvtier_tools.scale.results.objectives import Objective, misses, with_cpu_ratios
from kvtier_tools.scale.results.report import html_report
from kvtier_tools.scale.results.result import FleetChange, Point, Result, RunResult, growth, mean_growth
from kvtier_tools.scale.results.stats import TIERS, RequestStats

HOSTILE = "<script>alert('$x^$')</script> & \"{{ 7 * 7 }}\""
RUN = RunResult(
    policy="kvtier",
    workers=8,
    rate=10.0,
    requests=100,
    failed=0,
    failovers=2,
    lost_workers=0,
    hit_rate=0.5,
    ttft_p50_s=0.01,
    ttft_p90_s=0.2,
    ttft_p99_s=3.0,
    imbalance=1.2,
    late_p99_s=0.0,
    router_cpu_ms=2.0,
    router_memory_growth=None,
    worker_memory_growth=None,
    generator_behind=False,
    hit_rate_by_tier=dict.fromkeys(TIERS, 0.125),
    requests_by_worker={HOSTILE: 100},
    errors={HOSTILE: 1},
    events=[FleetChange(0.5, "kill", [HOSTILE])],
    timeline=[Point(0, 0, 0, None, None, None, 10**8, 10**8), Point(1, 100, 0, 0.5, 0.01, 3.0, None, None)],
)


def test_a_tally_counts_lateness_into_ttft_and_failures_into_nothing_else():
    served = [Played(100, 0.5, 0.25, [], name, {"device": 20, "disk": 5}) for name in "aaab"]
    stats = RequestStats([*served, Played(900, 0.0, error="UNAVAILABLE: none")])
    assert (stats.requests, stats.failed, stats.ttft_s(50), stats.late_s(99)) == (5, 1, 0.75, 0.5)
    assert (stats.hit_rate(), stats.hit_rate(["disk"])) == (0.25, 0.05)
    assert (stats.imbalance("ab"), stats.imbalance("abcd"), stats.imbalance("")) == (1.5, 3, None)


def test_errors_that_all_differ_do_not_grow_a_tally():
    stats = RequestStats(Played(1, error=f"ABORTED: number {number}") for number in range(1000))
    assert (stats.failed, len(stats.errors), stats.errors["ABORTED"]) == (1000, 21, 980)
    assert stats.hit_rate() is stats.ttft_s(50) is None


def test_growth_tells_a_leak_from_memory_that_has_levelled_off():
    times_s = range(0, 601, 10)
    assert growth([(at_s, 100 + min(at_s, 300)) for at_s in times_s], 600) == pytest.approx(0)
    assert growth([(at_s, 500 + at_s) for at_s in times_s], 600) == pytest.approx(0.2)
    assert growth([(at_s, None) for at_s in times_s], 600) is None


@pytest.mark.parametrize("other_s", [range(0, 500), range(500, 601)], ids=["leaves", "joins"])
@pytest.mark.parametrize("other_size", [10, 10_000])
def test_a_worker_that_leaves_or_joins_neither_hides_a_leak_nor_makes_one(other_s, other_size):
    def samples(size_at):
        others = {at_s: {"other": other_size} for at_s in other_s}
        return [(at_s, {"steady": size_at(at_s)} | others.get(at_s, {})) for at_s in range(0, 601, 10)]

    assert mean_growth(samples(lambda at_s: 500 + at_s), 600) == pytest.approx(0.2)
    assert mean_growth(samples(lambda _: 500), 600) == pytest.approx(0)
    assert mean_growth([(at_s, {"other": other_size} if at_s in other_s else {}) for at_s in range(601)], 600) is None


def test_no_worker_may_stop_unasked_unless_an_objective_allows_it():
    crashed = replace(RUN, lost_workers=1)
    for objectives in ([], [Objective.parse("failed=3", "at most")]):
        assert misses(objectives, [crashed]) == ["kvtier, 8 workers, 10/s: lost_workers is 1; it must be at most 0"]
    assert misses([Objective.parse("lost_workers=1", "at most")], [crashed]) == []
    assert misses([], [replace(RUN, lost_workers=None)]) == []  # a deployed service


def test_no_request_may_fail_unless_an_objective_allows_it_or_round_robin_is_only_the_comparison():
    failing, baseline = replace(RUN, failed=3), replace(RUN, failed=9, policy="round-robin")
    assert misses([], [failing, baseline]) == ["kvtier, 8 workers, 10/s: failed is 3; it must be at most 0"]
    assert misses([Objective.parse("failed=3", "at most")], [failing, baseline]) == []
    assert len(misses([], [baseline])) == 1


def test_a_figure_that_was_not_measured_misses_its_objective():
    (miss,) = misses([Objective.parse("ttft_p99_s=9", "at most")], [replace(RUN, ttft_p99_s=None)])
    assert "ttft_p99_s could not be measured" in miss


def test_router_cpu_is_compared_with_the_smallest_fleet_of_the_same_policy_and_rate():
    runs = [replace(RUN, workers=64, router_cpu_ms=3.0), RUN, replace(RUN, workers=64, rate=5, router_cpu_ms=9.0)]
    assert [run.router_cpu_ratio for run in with_cpu_ratios(runs)] == [1.5, 1, 1]


def test_a_job_that_breaks_off_keeps_its_runs_and_says_when_a_generator_fell_behind(monkeypatch, tmp_path, capsys):
    def run(_, asked):
        if asked.rate > 10:
            raise SetupError("a router has stopped")
        return replace(RUN, generator_behind=True, late_p99_s=0.5)

    monkeypatch.setattr(job, "ray_cluster", contextlib.nullcontext)
    monkeypatch.setattr(job.Runner, "run", run)
    service = Service("127.0.0.1:1", None, False, None, "token", None)
    plan = ScalePlan(service, Traffic("chat", 1, 1, 1, None, 1), [Run("kvtier", 0, rate) for rate in (10, 20)])
    with pytest.raises(SetupError):
        job.run_job(plan, [], [], tmp_path, {})
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["requests"], result["passed"], len(result["runs"])) == (100, False, 1)
    assert result["problems"] == ["only 1 of 2 runs have ended", "a router has stopped"]
    for text in (*result["warnings"], (tmp_path / "report.html").read_text(), capsys.readouterr().out):
        assert "the load generator fell behind, and sent one request in a hundred 0.50 s late" in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_file_in_which_outside_text_stays_text():
    unmeasured = dict.fromkeys(["hit_rate", "ttft_p50_s", "ttft_p90_s", "ttft_p99_s", "imbalance", "router_cpu_ms"])
    runs = [RUN, replace(RUN, workers=64, rate=20.0, policy="round-robin", **unmeasured)]
    page = Page(html_report(Result(False, HOSTILE, HOSTILE, 1, 8, 100, 0, False, [HOSTILE], [HOSTILE], runs)))
    assert "script" not in page.tags and page.text.count(HOSTILE) == 8
    assert all(words in page.text for words in ("Not passed", "Against fleet size", "Against rate", "50.0%"))
    assert "simulated" not in page.text and len(page.links) == 5
    for link in page.links:
        assert ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"))).tag.endswith(
            "svg"
        )


def test_a_simulated_report_says_so_in_every_heading():
    html = html_report(Result(True, "simulated", "chat", 1, 8, 100, 0, True, [], [], [RUN]))
    assert html.count("(simulated)</h") == html.count("</h1>") + html.count("</h2>") == 5

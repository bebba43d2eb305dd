import json
import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from kvtier import Client
from tests.certificates import issue
from tests.e2e.running import cluster_of, write_tenants
from tests.scraping import Page
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy" / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
VARIABLES = DASHBOARD["templating"]["list"]
RULES = [rule for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
RULE_TESTS = sorted(FOLDER.glob("*_test.yml"))
PROMTOOL = os.environ.get("PROMTOOL") or shutil.which("promtool")
needs_promtool = pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed; it comes with Prometheus")


def promtool(*arguments, text=None):
    done = subprocess.run([PROMTOOL, *map(str, arguments)], input=text, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """The metrics, the log and the answers of a real cluster, in a rollout."""
    folder = tmp_path_factory.mktemp("monitored")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    settings = {"tenants": write_tenants(folder / "tenants.json", "acme"), "cache_percent": 50, "log_format": "json"}
    settings |= {f"worker_tls_{kind}": path for kind, path in issue(folder / "tls", "127.0.0.1").items()}
    (disk_key := folder / "disk-key").write_text("5e" * 32)
    with (
        cluster_of(tiny_model, folder, disk_key_file=disk_key, **settings) as cluster,
        Client(cluster.grpc_address, api_key="key-acme") as client,
    ):
        options = {"max_tokens": 2, "route": "chat", "prompt_version": "v1", "cache_salt": "a secret salt"}
        answers = [client.generate("a secret prompt. " * 4, prompt_cache_key=str(n), **options) for n in range(8)]

        opener.addheaders = [("Authorization", f"Bearer {(folder / 'secrets' / 'metrics-token').read_text().strip()}")]

        def page_with_blocks():
            with opener.open(f"http://{cluster.http_address}/metrics") as response:
                page = Page(response.read().decode())
            return page.by("kvtier_tier_used_blocks", "tier").get("host") and page

        page = wait_for(page_with_blocks)
    return page, cluster.log, answers


def test_every_series_that_a_panel_or_a_rule_asks_for_exists(served):
    page, _, _ = served
    known = {rule["record"] for rule in RULES if "record" in rule}
    for query in [*PANEL_QUERIES, *(variable["query"] for variable in VARIABLES[1:]), *(r["expr"] for r in RULES)]:
        selectors = re.findall(r"([\w:]*kvtier[_:][\w:]*)(?:\{([^}]*)\})?", query)
        assert selectors or query.startswith("vector("), query
        labels = {"job", "instance"}
        for name, matchers in selectors:
            if name in known:
                labels |= {"tenant", "route"}
                continue
            samples = page.find(name)
            assert samples, f"{name} does not exist"
            labels |= {label for sample in samples for label in sample.labels}
            for label, values in re.findall(r'(\w+)(?:=~?|!=)"([^"]*)"', matchers):
                have = {sample.labels[label] for sample in samples if label in sample.labels}
                assert have or label == "job", f"{name} has no label {label}"
                assert values[:1] in ("", "$") or have >= set(values.split("|")), f"{name} has no {label} {values}"
        assert labels >= set(re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \(([^)]*)\)", query)))), query


def test_the_manual_has_every_metric_and_alert(served):
    manual = (ROOT / "docs/operating/monitoring.md").read_text()
    names = re.findall(r"# TYPE (kvtier_\w+)", served[0].text) + [rule["alert"] for rule in RULES if "alert" in rule]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_runbook_has_every_alert():
    runbook = (ROOT / "docs/operating/runbook.md").read_text()
    assert [rule["alert"] for rule in RULES if "alert" in rule and f"`{rule['alert']}`" not in runbook] == []


def test_metrics_and_json_logs_agree_with_the_answers(served):
    page, log, answers = served
    assert page.total("kvtier_cached_tokens_total") == sum(answer.cache.cached_tokens for answer in answers) > 0
    assert page.total("kvtier_prefill_saved_seconds_total") > 0
    lines = [json.loads(line) for line in log]
    assert {line["process"] for line in lines} >= {"router", "worker-0"}
    requests = [(line["request_id"], line["route"], line["cached_tokens"]) for line in lines if "status" in line]
    assert requests == [(answer.cache.request_id, "chat", answer.cache.cached_tokens) for answer in answers]
    assert not re.search("secret (prompt|salt)|key-acme", "".join(log) + page.text)


def test_every_alert_has_a_test_in_which_it_fires():
    tested = set(re.findall(r'alertname="(\w+)"', "".join(file.read_text() for file in RULE_TESTS)))
    assert tested == {rule["alert"] for rule in RULES if "alert" in rule}


@needs_promtool
def test_promtool_accepts_a_real_page(served):
    promtool("check", "metrics", text=served[0].text)


@needs_promtool
def test_the_rules_load_and_pass_their_tests():
    promtool("check", "config", FOLDER / "prometheus.yml")
    promtool("check", "rules", FOLDER / "alerts.yml", FOLDER / "thresholds.yml")
    promtool("test", "rules", *RULE_TESTS)


@needs_promtool
def test_every_panels_query_parses(tmp_path):
    values = {variable["name"]: ".*" for variable in VARIABLES} | {"__rate_interval": "1m", "__range": "1h"}
    queries = [re.sub(r"\$(\w+)", lambda match: values[match[1]], query) for query in PANEL_QUERIES]
    rules = [{"record": f"panel:query:n{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")

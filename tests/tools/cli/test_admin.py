"""What `kvtier admin` makes of a router's answers. tests/e2e/test_admin_cli.py has it against a real cluster."""

import base64
import hashlib
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from typer.testing import CliRunner

from kvtier.runtime.addresses import free_port
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import admin_pb2_grpc
from kvtier_tools.cli.admin.app import admin
from kvtier_tools.cli.admin.top import TrafficWindow

TOKEN = "t" * 32
HOSTILE = "[bold]w\x1b[2J\nx"


class Scripted:
    """Each method answers with what `answers` has for it: a message, a status, or a function of the request."""

    def __init__(self):
        self.answers, self.requests, self.tokens = {}, [], []

    def __getattr__(self, method):
        def handle(request, context):
            self.requests.append(request)
            self.tokens.append(dict(context.invocation_metadata())["authorization"].removeprefix("Bearer "))
            answer = self.answers[method]
            answer = answer(request) if callable(answer) else answer
            return context.abort(answer, "as scripted") if isinstance(answer, grpc.StatusCode) else answer

        return handle

    def run(self, *arguments, **options):
        env = {"KVTIER_ROUTER": self.address, "KVTIER_ADMIN_TOKEN": TOKEN}
        return CliRunner().invoke(admin, list(map(str, arguments)), env=env, catch_exceptions=False, **options)


@pytest.fixture
def router():
    scripted, server = Scripted(), grpc.server(ThreadPoolExecutor(4))
    admin_pb2_grpc.add_AdminServicer_to_server(scripted, server)
    scripted.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield scripted
    server.stop(0).wait()


def status(*versions, **worker):
    routers = [{"id": f"r{index}", "tenants_version": version} for index, version in enumerate(versions)]
    return pb.StatusResponse(routers=routers, workers=[{"name": "w", "state": "serving", "indexed_blocks": 7} | worker])


def test_it_starts_without_the_servers_or_their_libraries():
    code = "import sys, kvtier_tools.cli.admin.app; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"kvtier_router", "kvtier_workers", "pydantic", "numpy", "torch", "aiohttp", "yaml"}


def test_json_has_numbers_as_numbers_and_options_may_stand_before_the_verb(router):
    router.answers["Status"] = status("v1", "v1")
    for arguments in (["--json", "status"], ["status", "--json"]):
        result = router.run(*arguments)
        answer = json.loads(result.stdout)
        assert (result.exit_code, answer["workers"][0]["indexed_blocks"], answer["problems"]) == (0, 7, [])


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (status("v1", "v2"), "different versions"),
        (status("v1", state="out", problem="unreachable"), "the worker w is out: unreachable"),
        (status("v1", state="draining"), "no worker is serving"),
        (status("v1", tiers=[{"tier": "disk", "failed_share": 0.5}]), "the disk tier of w is failing"),
    ],
)
def test_status_fails_when_something_is_wrong(router, answer, problem):
    router.answers["Status"] = answer
    result = router.run("status")
    assert result.exit_code == 3 and problem in result.stderr and "r0" in result.stdout


@pytest.mark.parametrize("arguments", [["status"], ["workers"], ["top", "--once"], ["explain", "x"], ["undrain", "w"]])
def test_names_stay_text(router, arguments):
    router.answers = {
        "Status": status(HOSTILE, name=HOSTILE, state="out", problem=HOSTILE),
        "Explain": pb.Explanation(report={"worker": HOSTILE, "divergence": {"parts": [HOSTILE]}}, summary=HOSTILE),
        "Drain": pb.Receipt(summary=HOSTILE, workers=[{"name": HOSTILE, "problem": HOSTILE}]),
    }
    output = router.run(*arguments).output
    assert "\x1b" not in output and "[bold]w\\x1b[2J x" in output


@pytest.mark.parametrize(("code", "exit_code"), [("NOT_FOUND", 4), ("PERMISSION_DENIED", 6), ("INVALID_ARGUMENT", 1)])
def test_each_kind_of_failure_has_its_exit_status(router, code, exit_code):
    router.answers["Explain"] = grpc.StatusCode[code]
    result = router.run("explain", "x")
    assert (result.exit_code, result.stderr) == (exit_code, f"error: {code}: as scripted\n")


def test_a_router_that_is_not_there_has_its_exit_status(router):
    result = router.run("--router", f"127.0.0.1:{free_port('127.0.0.1')}", "status")
    assert result.exit_code == 5 and "no router answers" in result.stderr


def test_a_flag_wins_over_a_variable_and_a_missing_token_is_named(router, tmp_path):
    router.answers["Status"] = status("")
    result = router.run("status", "--data-dir", tmp_path)
    assert result.exit_code == 6 and "admin-token" in result.stderr and not router.requests
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets" / "admin-token").write_text("own" * 8 + "\r\n")
    assert router.run("status", "--data-dir", tmp_path).exit_code == 0 and router.tokens == ["own" * 8]


@pytest.mark.parametrize("arguments", [["purge", "--all"], ["tenants", "remove", "a"], ["tenants", "rotate", "a"]])
def test_destructive_verbs_confirm(router, arguments):
    router.answers = dict.fromkeys(["Purge", "EditTenant"], pb.Receipt(confirmed=True))
    for typed in ("", "n\n", "\n"):
        result = router.run(*arguments, input=typed)
        assert result.exit_code == 1 and "--yes" in result.stderr and not router.requests
    assert [router.run(*arguments, input="y\n").exit_code, router.run(*arguments, "--yes").exit_code] == [0, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        ["purge", "--yes"],
        ["purge", "--yes", "--tenant", ""],
        ["purge", "--yes", "--all", "--tenant", "a"],
        ["purge", "--yes", "--tenant", "a", "--cache-salt", "user-1"],
        ["purge", "--yes", "--tenant", "a", "--prompt", ""],
        ["cache", "off", "--tenant", ""],
        ["pin", "--prompt", "x", "--ttl", "soon"],
        ["pin", "--prompt", "x", "--ttl", "31d"],
        ["unpin"],
        ["status", "--timeout-s", "nan"],
    ],
)
def test_an_unclear_scope_or_time_calls_nothing(router, arguments):
    result = router.run(*arguments)
    assert result.exit_code and result.stderr.startswith("error: ") and not router.requests


def test_a_purge_fails_and_names_the_workers_that_did_not_confirm(router):
    workers = [{"name": "w0", "blocks": {"disk": 1200}}, {"name": "w1", "problem": "unreachable"}]
    router.answers["Purge"] = pb.Receipt(id="abc", workers=workers)
    result = router.run("purge", "--tenant", "a", "--yes")
    assert result.exit_code == 3 and "receipt abc" in result.stdout and "disk 1,200" in result.stdout
    assert result.stderr == "error: not confirmed by the worker w1 (unreachable)\n"


def test_a_secret_has_stdout_to_itself_and_the_key_stays_here(router):
    router.answers["EditTenant"] = pb.Receipt(tenants={"file_name": "t.yaml", "content": "# é\r\ntenants: []"})
    result = router.run("tenants", "add", "a", "--secret-name", "mine")
    secret, key = json.loads(result.stdout), result.stderr.split()[-1]
    assert (result.exit_code, secret["kind"], secret["metadata"]["name"]) == (0, "Secret", "mine")
    assert base64.b64decode(secret["data"]["t.yaml"]).decode() == "# é\r\ntenants: []"
    assert router.requests[0].api_key_sha256 == hashlib.sha256(key.encode()).hexdigest()


@pytest.mark.parametrize("verb", ["tenants add a", "tenants rotate a -y", "tenants remove a -y", "cache off"])
def test_an_edit_is_forced_only_when_asked(router, verb):
    router.answers["EditTenant"] = router.answers["SwitchCache"] = pb.Receipt(confirmed=True)
    assert [router.run(*verb.split(), *flag).exit_code for flag in ([], ["--force"])] == [0, 0]
    assert [request.force for request in router.requests] == [False, True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_warm_takes_lines_of_text(router, tmp_path, encoding):
    router.answers["Warm"] = pb.WarmResponse(worker="w", prompt_tokens=5)
    (path := tmp_path / "prompts.txt").write_bytes("[INST] one\r\n\r\n两个".encode(encoding))
    assert router.run("warm", path, "--prefetch", "host").exit_code == 0
    assert {(item.prompt.text, item.prefetch_tier) for item in router.requests} == {
        ("[INST] one", "host"),
        ("两个", "host"),
    }


@pytest.mark.parametrize("content", [b"a\n\xff\nb", "a\n\ud800\nb".encode("utf-16", "surrogatepass")])
def test_warm_names_a_line_that_is_not_text_and_does_not_guess_at_it(router, tmp_path, content):
    router.answers["Warm"] = pb.WarmResponse()
    (path := tmp_path / "prompts.txt").write_bytes(content)
    result = router.run("warm", path)
    assert result.exit_code == 3 and result.stderr.startswith("line 2: ")
    assert {item.prompt.text for item in router.requests} == {"a", "b"}
    path.write_bytes("a".encode("utf-16")[:-1] + b"\0b")
    assert "line 1: the prompt is not valid Unicode; save the file as UTF-8" in router.run("warm", path).stderr


def test_warm_goes_on_after_a_bad_line_and_names_it(router, tmp_path):
    router.answers["Warm"] = lambda r: grpc.StatusCode.INVALID_ARGUMENT if "bad" in str(r) else pb.WarmResponse()
    chat = {"system": "s", "messages": [{"role": "user", "content": "hi"}]}
    lines = ['{"prompt": "a"}', '{"prompt": ', '{"prompt": "bad"}', '{"other": 1}', json.dumps({"body": chat})]
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    result = router.run("warm", path, "--json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, [item["line"] for item in answer["warmed"]]) == (3, [1, 5])
    assert sorted(item["line"] for item in answer["failed"]) == [2, 3, 4]
    assert sum(bool(request.prompt.anthropic_body) for request in router.requests) == 1


@pytest.mark.parametrize("first", ["{broken", "# exported today", "```json", 'ent": "cut off"}]}'])
def test_warm_takes_no_log_for_text_because_of_its_first_line(router, tmp_path, first):
    router.answers["Warm"] = pb.WarmResponse()
    (path := tmp_path / "requests.log").write_text(f'{first}\n{{"prompt": "a"}}\n')
    result = router.run("warm", path)
    assert result.exit_code == 3 and result.stderr.startswith("line 1: ")
    assert [json.loads(item.prompt.openai_body)["prompt"] for item in router.requests] == ["a"]


@pytest.mark.parametrize(("name", "text"), [("a.JSONL", '"a\\nb"\n"c"'), ("list", '[\n "a\\nb",\n "c"\n]')])
def test_warm_takes_json_strings_without_their_quotes(router, tmp_path, name, text):
    router.answers["Warm"] = pb.WarmResponse()
    (tmp_path / name).write_text(text)
    assert router.run("warm", tmp_path / name).exit_code == 0
    assert {item.prompt.text for item in router.requests} == {"a\nb", "c"}


def test_warm_skips_a_line_of_an_unknown_model_wherever_it_stands(router, tmp_path):
    router.answers["Warm"] = lambda r: grpc.StatusCode.NOT_FOUND if "other" in str(r) else pb.WarmResponse()
    (path := tmp_path / "prompts.txt").write_text("other\na\nb")
    result = router.run("warm", path, "--concurrency", 1, "--json")
    assert (result.exit_code, len(json.loads(result.stdout)["warmed"])) == (3, 2)
    assert router.run("warm", path, "--model", "other").exit_code == 4


def test_prefetch_alone_means_the_host(router, tmp_path):
    router.answers["Warm"] = pb.WarmResponse()
    (path := tmp_path / "prompts.txt").write_text("a")
    for arguments in ([path, "--prefetch"], ["--prefetch", path], ["--prefetch", "device", path]):
        assert router.run("warm", *arguments).exit_code == 0
    assert [item.prefetch_tier for item in router.requests] == ["host", "host", "device"]


def test_tenants_alone_lists_them(router):
    router.answers["ListTenants"] = pb.ListTenantsResponse(tenants=[{"id": "acme"}])
    for arguments in (["--json"], ["--json", "list"]):
        assert json.loads(router.run("tenants", *arguments).stdout)["tenants"][0]["id"] == "acme"
    assert len(router.requests) == 2


def test_a_name_that_no_secret_can_have_calls_nothing(router):
    assert router.run("tenants", "add", "a", "--secret-name", "My Tenants").exit_code == 2 and not router.requests


def test_top_shows_every_tier_in_80_columns(router, monkeypatch):
    tiers = [{"tier": tier, "capacity_blocks": 10**5, "used_blocks": 77_000} for tier in ("device", "host", "disk")]
    router.answers["Status"] = answer = status(model="HuggingFaceTB/SmolLM2-135M-Instruct", block_size=32, tiers=tiers)
    answer.routers.extend(routers(10))
    monkeypatch.setenv("COLUMNS", "80")
    output = router.run("top", "--once").stdout
    assert max(map(len, output.splitlines())) <= 80 and output.count("77%") == 3 and "host 50.0%" in output


def test_warm_stops_at_what_would_fail_every_prompt(router, tmp_path):
    router.answers["Warm"] = grpc.StatusCode.PERMISSION_DENIED
    (path := tmp_path / "prompts.txt").write_text("a\n" * 100)
    assert router.run("warm", path).exit_code == 6 and len(router.requests) < 10


def routers(*counts, uptime_s=1000):
    """Each request has 100 tokens, of which 50 hit, and takes between 0.1 and 0.2 s."""

    def traffic(n):
        ttft = {"ttft_bounds_s": [0.1, 0.2, math.inf], "ttft_counts": [0, n, 0], "ttft_sum_s": 0.15 * n}
        return {"requests": n, "prompt_tokens": 100 * n, "cached_tokens": {"host": 50 * n}} | ttft

    return [pb.RouterStatus(id=str(index), uptime_s=uptime_s, traffic=traffic(n)) for index, n in enumerate(counts)]


def test_top_sums_the_routers_over_its_window():
    window = TrafficWindow(10)
    first = window.add(routers(100, 200), 0)
    assert (first.window_s, first.requests, first.hit_rate_by_tier) == (None, 300, {"host": 0.5})
    assert (first.ttft_mean_s, first.ttft_p90_s) == pytest.approx((0.15, 0.19))
    assert window.add(routers(110, 201), 5).requests == 11
    assert window.add(routers(110, 203, 5000), 10).requests == 13  # the third router's past stays out
    assert window.add(routers(110, 203, 5001, 4, uptime_s=3), 15).requests == 2 + 1 + 4
    assert window.add(routers(110, 203), 60).ttft_p50_s is None

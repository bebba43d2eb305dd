"""Starting, stopping and killing."""

import signal
import socket

import psutil
import pytest

from kvtier import Client, RequestError
from kvtier.runtime.datadir import locked
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from tests import tiny
from tests.e2e.running import SMALL_FLAGS, all_gone, cluster_of, kvtier, part, server, tiers, worker_channel
from tests.waiting import wait_for

PROMPT = tiny.random_tokens(100, 0)
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Its answers take minutes, so only a cancellation can end one within a test."""
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)


def up(model, tmp_path):
    flags = ["--model", model, "--data-dir", tmp_path / "data", "--grpc-port=0", "--http-port=0", *SMALL_FLAGS]
    return server(tmp_path / "log", "up", *flags)


def test_up_stops_everything_on_any_signal_and_keeps_the_disk_tier(tiny_model, tmp_path):
    for number, expected in [(signal.SIGTERM, {}), (signal.SIGINT, {"disk": 99}), (signal.SIGKILL, {"disk": 99})]:
        with up(tiny_model, tmp_path) as running:
            address = running.wait_for_line(r"kvtier is ready: gRPC on (\S+),")[1]
            processes = psutil.Process(running.process.pid).children(recursive=True)
            with Client(address) as client:
                assert tiers(client.generate(PROMPT, max_tokens=1)) == expected
            running.process.send_signal(number)
            assert running.process.wait(60) == (-9 if number == signal.SIGKILL else 0)
            assert len(processes) == 4 and all_gone(processes)
            assert "Traceback" not in running.log.read_text()


def test_a_signal_ends_a_download_that_hangs(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        hub.settimeout(60)
        with up("acme/model", tmp_path) as running, hub.accept()[0]:
            running.process.terminate()
            assert running.process.wait(30) == -signal.SIGTERM


def test_up_replaces_a_worker_whose_engine_dies_and_the_answer_goes_on_there(long_model, tmp_path):
    flags = ["--data-dir", tmp_path, "--grpc-port=0", "--http-port=0", "--worker-wait-s=600", "--threads=1"]
    with server(tmp_path / "log", "up", "--model", long_model, *flags) as running:
        address = running.wait_for_line(r"kvtier is ready: gRPC on (\S+),")[1]
        (worker,) = [p for p in psutil.Process(running.process.pid).children() if "worker" in p.cmdline()]
        processes = [worker, *worker.children()]
        with Client(address) as client:
            stream = client.stream(PROMPT, **ENDLESS)
            first = next(stream)
            part(worker.pid, "engine.process").kill()
            assert all_gone(processes)
            running.wait_for_line(r"(?s)engine process was killed by signal 9.* is in")
            tokens = first.token_ids + [next(stream).token_ids[0] for _ in range(149)]
            stream.close()
            assert tokens == client.generate(PROMPT, max_tokens=150, ignore_eos=True).token_ids
        processes = psutil.Process(running.process.pid).children(recursive=True)
    assert all_gone(processes)


def test_a_worker_outlives_its_disk_process_and_flushes_a_slow_one(tiny_model, tmp_path):
    cluster = cluster_of(tiny_model, tmp_path)
    with cluster, Client(cluster.grpc_address) as client:
        worker = cluster.workers[0]
        part(worker.pid, "disk_process").kill()
        assert client.generate([1] * 50, max_tokens=1).token_ids == tiny.plain_greedy(tiny_model, [1] * 50, 1)
        wait_for(lambda: sum("the disk tier holds" in line for line in cluster.log) == 2)
        disk, engine = part(worker.pid, "disk_process"), part(worker.pid, "engine.process")
        disk.suspend()
        client.generate(PROMPT, max_tokens=1)
        worker.terminate()
        assert all_gone([engine])
        disk.resume()
    with cluster, Client(cluster.grpc_address) as client:
        assert tiers(client.generate(PROMPT, max_tokens=1)) == {"disk": 99}


def test_an_engine_that_hangs_fails_its_requests_and_stops_its_worker(tiny_model, tmp_path):
    cluster = cluster_of(tiny_model, tmp_path, engine_timeout_s=1, worker_wait_s=0)
    with cluster, Client(cluster.grpc_address) as client:
        part(cluster.workers[0].pid, "engine.process").suspend()
        with pytest.raises(RequestError, match="UNAVAILABLE"):
            client.generate(PROMPT)
        assert "engine process was killed" in wait_for(cluster.workers[0].failure)


def test_a_worker_and_a_router_started_apart(long_model, tmp_path):
    sizes = ["--device-cache=200000tokens", "--host-cache=0", "--disk-cache=8MiB", "--max-running=1", "--max-waiting=0"]
    shared = ["--data-dir", tmp_path, "--grpc-port=0"]
    with server(tmp_path / "worker.log", "worker", "--model", long_model, "--no-peer-fetch", *shared, *sizes) as worker:
        address = worker.wait_for_line(r"serving on (\S+)")[1]
        listening = {c.laddr.port for c in psutil.Process(worker.process.pid).net_connections() if c.status == "LISTEN"}
        assert listening == {int(address.rpartition(":")[2])}
        with (
            server(
                tmp_path / "router.log", "router", "--worker-addresses", address, "--http-port=0", *shared
            ) as router,
            Client(router.wait_for_line(r"gRPC on (\S+),")[1]) as client,
            worker_channel(address, tmp_path / "secrets/worker-token") as channel,
        ):
            router.wait_for_line(" is in")
            stub = WorkerStub(channel)
            assert stub.Generate(pb.WorkerGenerateRequest()).code().name == "FAILED_PRECONDITION"

            watch = stub.Watch(pb.WatchRequest(), timeout=60)
            stream = client.stream(PROMPT, **ENDLESS)
            next(stream)
            assert any(response.update.load.requests for response in watch)
            with pytest.raises(RequestError, match="RESOURCE_EXHAUSTED"):
                client.generate(PROMPT)
            stream.close()
            assert any(not response.update.load.requests for response in watch)
            assert tiers(client.generate(PROMPT, max_tokens=1)) == {"device": 99}

        parts = psutil.Process(worker.process.pid).children()
        worker.process.kill()
        assert len(parts) == 2 and all_gone(parts)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("up --grpc-port={busy}", "port {busy} on 127.0.0.1 is already in use"),
        ("up --http-port={busy}", "another --http-port"),
        ("worker --grpc-port={busy}", "already in use"),
        ("router --worker-addresses=127.0.0.1:{busy} --http-port={busy}", "another --http-port"),
        ("router", "no workers"),
        ("up --data-dir={file}/data", "cannot write to the data folder"),
        ("worker --data-dir={file}", "it is not a folder"),
        ("up --data-dir={used}", "is in use"),
        ("worker --data-dir={used}", "is in use"),
        ("up --disk-cache=big", "'big' is not a size"),
        ("up --workers=2 --device-cache=100", "--device-cache is 100 B, less than one block"),
        ("up --disk-cache=1KB", "too small for one block"),
        ("up --model=/no/such/model", "is not a folder"),
        ("up --tenants={file}.missing", "cannot read the tenants file"),
        ("up --bind=0.0.0.0", "--allow-open-access"),
    ],
)
def test_a_bad_start_gets_one_clear_line(tiny_model, tmp_path, monkeypatch, arguments, cause):
    for name, value in {"MODEL": tiny_model, "DATA_DIR": tmp_path / "data", "GRPC_PORT": 0, "HTTP_PORT": 0}.items():
        monkeypatch.setenv(f"KVTIER_{name}", str(value))
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy, locked(tmp_path / "used"):
        values = {"busy": busy.getsockname()[1], "file": tmp_path / "file", "used": tmp_path / "used"}
        result = kvtier(*arguments.format(**values).split())
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert (result.returncode, line[:7]) == (1, "error: ")
    assert cause.format(**values) in line


def test_the_demo_hits_each_tier_in_turn(tiny_model):
    result = kvtier("demo", "--model", tiny_model, "--document-tokens", 300)
    rows = [[cell != "0" for cell in line.split()[-3:]] for line in result.stdout.splitlines() if "worker-" in line]
    assert rows == [[tier == hit for tier in range(3)] for hit in (None, 0, 1, 2, None)], result.stderr
    assert "Every request got the same tokens." in result.stdout

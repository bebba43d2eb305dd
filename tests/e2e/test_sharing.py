"""Several tenants on one real worker."""

from kvtier.runtime.datadir import secret_file
from tests.e2e.running import server, worker_channel
from tests.e2e.test_peers import Worker
from tests.workers import sharing_checks


def test_no_tenant_holds_up_another_with_a_flood_or_a_grammar(tiny_model, tmp_path):
    token_file = secret_file(tmp_path, "worker-token")
    flags = [f"--model={tiny_model}", f"--data-dir={tmp_path / 'a'}", f"--worker-token-file={token_file}"]
    sizes = ["--device-cache=1024tokens", "--disk-cache=0", "--max-running=2", "--threads=1"]
    with server(tmp_path / "log", "worker", "--grpc-port=0", *flags, *sizes) as running:
        with worker_channel(running.wait_for_line(r"serving on (\S+)")[1], token_file) as channel:
            worker = Worker(channel)
            sharing_checks.a_quiet_tenant_passes_a_flood_whose_answers_stay_the_same(worker)
            sharing_checks.an_endless_grammar_is_refused_and_a_stopped_one_holds_up_nobody(worker, running.process.pid)
        assert "Traceback" not in running.log.read_text()

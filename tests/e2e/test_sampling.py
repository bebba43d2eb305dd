from tests.e2e.test_worker_verbs import worker
from tests.workers import sampling_checks


def test_a_worker_announces_the_sampling_options_and_honours_them(tiny_model, tmp_path):
    with worker(tiny_model, tmp_path) as running:
        assert running.hello.sampling_options
        for check in sampling_checks.ALL:
            check(running, tiny_model)

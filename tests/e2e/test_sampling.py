from tests.e2e.test_worker_verbs import worker
from tests.workers import sampling_checks


def test_a_worker_honours_the_sampling_options(tiny_model, tmp_path):
    with worker(tiny_model, tmp_path) as running:
        for check in sampling_checks.ALL:
            check(running, tiny_model)

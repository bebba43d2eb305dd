"""lm-eval scores a tiny random model through the router as it does with transformers. No script is involved."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.clients.cluster import URL

# Longer than a block, and the same in every question: a cache hit must not cost the prompt its log-probabilities.
DESCRIPTION = "These are sums of two small numbers. Each has four answers, of which one is right.\n\n"
SUMS = [(first, second) for first in (2, 13, 40, 75) for second in (1, 8, 26)]


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [
        {"sum": f"{a} + {b}", "choices": [str(a + b + at - row % 4) for at in range(4)], "right": row % 4}
        for row, (a, b) in enumerate(SUMS)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": DESCRIPTION,
        "doc_to_text": "{{sum}} =",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def score(backend, arguments, **options):
        """The accuracy, and each choice's log-likelihood and whether it is the greedy one."""
        report = lm_eval.simple_evaluate(
            backend, arguments, tasks=["sums"], task_manager=manager, bootstrap_iters=0, **options
        )
        choices = [choice for sample in report["samples"]["sums"] for choice in sample["filtered_resps"]]
        return report["results"]["sums"]["acc,none"], *zip(*choices, strict=True)

    return score


def test_a_multiple_choice_task_scores_as_on_the_hf_backend(models, score):
    model = models["qwen3"]
    accuracy, likelihoods, greedy = score("hf", {"pretrained": str(model.folder), "dtype": "float32"}, device="cpu")
    assert len(set(likelihoods)) == 4 * len(SUMS)
    served = {"model": model.name, "tokenizer": str(model.folder), "base_url": f"{URL}/v1/completions"}
    for batch_size in (1, 8):
        scored = score("local-completions", served, batch_size=batch_size)
        assert scored == (accuracy, pytest.approx(likelihoods, abs=1e-3), greedy)

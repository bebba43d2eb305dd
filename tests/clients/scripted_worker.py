"""A real worker whose model leans towards the words of a script: `python scripted_worker.py worker FLAGS`.

The script is added to the model's logits before the grammar's mask, so the cache, the grammar and the sampler all do
their real work. Without a script, the logits are the model's own.

The file `$SCRIPT` holds a list with an entry for each request to come. An entry is a list of answers as token ids, and
the model takes the last one that the grammar allows. Each request's prompt is appended to `$PROMPTS`.
"""

import json
import math
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

ENGINE = "kvtier_workers.engine.process"
LEAN = 100.0  # far above any logit of a tiny random model


def next_entry(prompt):
    script, prompts = Path(os.environ["SCRIPT"]), Path(os.environ["PROMPTS"])
    if not script.exists():
        return None
    with prompts.open("a") as file:
        print(json.dumps(prompt), file=file)
    entries = json.loads(script.read_text())
    script.write_text(json.dumps(entries[1:]))
    return entries[0] if entries else []


def lean(logits, sequence):
    if not hasattr(sequence, "scripted_answers"):
        sequence.scripted_answers = next_entry(list(sequence.tokens))
    if sequence.scripted_answers is None:
        return
    said = list(sequence.tokens[sequence.prompt_tokens :])
    ahead = [answer[len(said)] for answer in sequence.scripted_answers if answer[:-1][: len(said)] == said]
    for rank, token in enumerate(ahead, 1):
        logits[token] = LEAN * rank
    if not ahead:
        logits[:] = math.nan  # off the script, so fail the request rather than babble up to the context length


def run_engine():
    import torch

    from kvtier_workers.engine.runner import LaunchedStep

    sample = LaunchedStep.sample

    @torch.inference_mode()
    def sample_by_script(step):
        for logits, work in zip(step._logits, step._sampling, strict=True):
            lean(logits, work.sequence)
        sample(step)

    with mock.patch.object(LaunchedStep, "sample", sample_by_script):
        runpy.run_module(ENGINE, run_name="__main__")


def run_worker():
    from kvtier.runtime.children import module_command
    from kvtier_tools.__main__ import main

    def command(module, *arguments):
        if module == ENGINE:
            return [sys.executable, "-P", __file__, *map(str, arguments)]
        return module_command(module, *arguments)

    with mock.patch("kvtier.runtime.children.module_command", command):
        main()


if __name__ == "__main__":
    run_worker() if sys.argv[1] == "worker" else run_engine()

"""Time and memory of `kvtier lint` on logs of 16 KB requests: `python -m tests.tools.lint.scale [REQUESTS]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tools.lint.logs import FAULTS, Writer, body, jsonl, support_log

RULES = {"en": 160, "zh": 210}  # about 16 KB with the rest


def all_different(language, requests):
    write = Writer(language, 0)
    sentences = RULES[language] * 6 // 5
    return (body("openai", "Summarize.", [write.lines(sentences)]) for _ in range(requests))


def logs(requests):
    for language, rules in RULES.items():
        for name, faults in {"clean": [], "timestamp": ["timestamp"], "all eight faults": FAULTS}.items():
            yield f"{language}, {name}", support_log(faults, language, requests=requests, rules=rules)
        yield f"{language}, all different", all_different(language, requests)


def measure(path):
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "kvtier_tools", "lint", path, "--json"], stdout=subprocess.PIPE
    ) as lint:
        report = json.load(lint.stdout)
        _, _, used = os.wait4(lint.pid, 0)
    return (
        f"{path.stat().st_size / report['requests'] / 1000:.1f} KB a request, {time.monotonic() - started:.0f} s, "
        f"{used.ru_utime + used.ru_stime:.0f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB; hit rate "
        f"{report['hit_rate']:.1%} to {report['hit_rate_fixed']:.1%}, findings: {len(report['findings'])}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        for title, bodies in logs(int(sys.argv[1]) if sys.argv[1:] else 10_000):
            with log.open("w", encoding="utf-8") as file:
                file.writelines(jsonl([each]) for each in bodies)
            print(f"{title}: {measure(log)}", flush=True)

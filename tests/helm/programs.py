"""The programs that these tests need. With HELM_TESTS=required, as in CI, a missing one fails and does not skip."""

import os
import shutil
import subprocess

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("HELM_TESTS") == "required" else pytest.skip)(
        f"{reason}; see docs/operating/kubernetes.md"
    )


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        unavailable(f"not on the path: {', '.join(missing)}")


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done

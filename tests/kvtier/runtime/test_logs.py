import json
import subprocess
import sys

PROGRAM = """
import logging, subprocess, sys, warnings
from kvtier.runtime import logs

logs.start_logging("100%", sys.argv[1])
log = logging.getLogger("kvtier.test")
logs.REQUEST_ID.set("r-1")
log.info("request", extra={"facts": {"route": "a b\\n\\x1b", "tokens": 3}})
logs.REQUEST_ID.set("")
child = "import logging; from kvtier.runtime import logs; logs.start_logging('child'); "
child += "logging.error('lost'); print('stray')"
for line in subprocess.check_output([sys.executable, "-c", child], stderr=subprocess.STDOUT, text=True).splitlines():
    logs.relay(sys.argv[1], line)
warnings.warn("old")
raise KeyError("broken")
"""


def logged(log_format):
    done = subprocess.run([sys.executable, "-c", PROGRAM, log_format], capture_output=True, text=True, timeout=120)
    return done.stderr.splitlines()


def test_every_line_is_json_in_children_and_after_a_crash_too():
    request, child, stray, warning, crash = map(json.loads, logged("json"))
    assert request.pop("time").endswith("+00:00")
    facts = {"request_id": "r-1", "route": "a b\n\x1b", "tokens": 3}
    assert request == {"level": "info", "process": "100%", "message": "request", **facts}
    assert (child["process"], child["message"], "request_id" in child) == ("child", "lost", False)
    assert stray["message"] == "stray" and "old" in warning["message"]
    assert crash["exception"].endswith("KeyError: 'broken'")


def test_a_callers_text_stays_on_its_line_in_a_text_log():
    request, child, stray, *_ = logged("text")
    assert request.endswith(r" 100% INFO request request_id=r-1 route='a b\n\x1b' tokens=3")
    assert child.endswith(" child ERROR lost") and stray == "stray"

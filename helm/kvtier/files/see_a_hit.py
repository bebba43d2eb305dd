"""`helm test`: sends each model a new prompt, and then the same one, which must come from the cache."""

import argparse
import json
import os
import random
import ssl
import sys
import time
import urllib.error
import urllib.request
from typing import Any

WAIT_S = 240  # for routers and workers; `helm test` itself gives up after 300
REPEATS = 5  # another router may not have heard of the blocks yet
FIRST_TOKENS = 128
NOT_YET = (404, 429, 503)


class Routers:
    def __init__(self, url: str, certificate: str | None) -> None:
        context = None
        if certificate:  # it alone is trusted, whatever it names and whoever signed it
            context = ssl.create_default_context(cafile=certificate)
            context.check_hostname = False
            context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        direct = urllib.request.ProxyHandler({})
        self._opener = urllib.request.build_opener(direct, urllib.request.HTTPSHandler(context=context))
        self._url = url
        self._deadline = time.monotonic() + WAIT_S

    def complete(self, model: str, prompt: list[int]) -> dict[str, Any]:
        """The cache report of one answer."""
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "route": "helm-test"}
        key = os.environ.get("KVTIER_API_KEY", "").strip()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = urllib.request.Request(f"{self._url}/v1/completions", json.dumps(body).encode(), headers)
        while True:
            try:
                with self._opener.open(request, timeout=60) as response:
                    return dict(json.load(response)["kvtier"])
            except urllib.error.HTTPError as error:
                problem = f"{error.code} {error.read().decode(errors='replace')}"
                if error.code == 401:
                    sys.exit("error: the routers want a tenant's key; put one in the tenants Secret as api-key")
                if error.code not in NOT_YET:
                    sys.exit(f"error: {model}: {problem}")
            except OSError as error:
                problem = f"no router answers at {self._url}: {error}"
            if time.monotonic() > self._deadline:
                sys.exit(f"error: {model}: {problem}")
            time.sleep(1)


def see_a_hit(routers: Routers, model: str) -> None:
    """The engine may have chosen the block size, so the prompt grows until it has a full block."""
    prompt = random.choices(range(32, 127), k=FIRST_TOKENS + 1)
    while routers.complete(model, prompt).get("miss_reason") == "too_short":
        prompt = random.choices(range(32, 127), k=2 * len(prompt) - 1)
    for _ in range(REPEATS):
        report = routers.complete(model, prompt)
        if report["cached_tokens"]:
            print(f"{model}: {report['cached_tokens']} of {len(prompt)} tokens were cached on {report['worker']}")
            return
        time.sleep(1)
    sys.exit(f"error: {model}: a repeated prompt missed ({report.get('miss_reason')}, request {report['request_id']})")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--url", required=True)
    parser.add_argument("--models", type=json.loads, required=True, help="as a JSON list")
    parser.add_argument("--certificate")
    options = parser.parse_args()
    if not options.models:
        sys.exit("error: every group has 0 replicas")
    routers = Routers(options.url, options.certificate)
    for model in options.models:
        see_a_hit(routers, model)


if __name__ == "__main__":
    main()

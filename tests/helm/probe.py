"""Runs a container's probe as the kubelet would, for up to 5 s: `probe.py IP PROBE_AS_JSON`."""

import json
import ssl
import sys
import time
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def passes(ip, probe):
    if call := probe.get("grpc"):
        with grpc.insecure_channel(f"{ip}:{call['port']}") as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        return answer.status == answer.SERVING
    call = probe["httpGet"]
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    url = f"{call['scheme'].lower()}://{ip}:{call['port']}{call['path']}"
    with urllib.request.urlopen(url, timeout=5, context=unverified):
        return True


if __name__ == "__main__":
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        try:
            if passes(sys.argv[1], json.loads(sys.argv[2])):
                sys.exit()
        except (OSError, grpc.RpcError):
            pass
        time.sleep(0.2)
    sys.exit(1)

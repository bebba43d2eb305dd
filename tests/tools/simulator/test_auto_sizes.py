import json

from tests.e2e.running import kvtier


def test_auto_tiers_follow_the_simulated_device_pool(tmp_path):
    row = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [0]}
    (trace := tmp_path / "one.jsonl").write_text(json.dumps(row))
    done = kvtier("simulate", trace, "--device-cache=100ktokens", "--host-cache=auto", "--disk-cache=Auto", "--json")
    fleet = json.loads(done.stdout)["fleet"]
    assert fleet["host_tokens"] == 200_000 and 840_000 < fleet["disk_tokens"] < 850_000
    done = kvtier("simulate", trace, "--device-cache=1GiB,2GiB", "--host-cache=auto")
    assert "--host-cache: `auto` follows the device pool; give one --device-cache" in done.stderr

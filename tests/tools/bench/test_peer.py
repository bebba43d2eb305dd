import json

from kvtier_tools.cli.bench.app import peer


def test_the_peer_benchmark_moves_every_block_both_ways_and_shows_the_ratio(tmp_path, capsys):
    peer(blocks=40, block_kib=16, rounds=2, out=tmp_path)
    result = json.loads((tmp_path / "peer.json").read_text())
    assert [len(speed["samples_s"]) for speed in result["speeds"].values()] == [2, 2]
    assert result["ratio"] > 0
    assert f"{result['ratio']:.0%} of a raw socket" in capsys.readouterr().out and (tmp_path / "peer.png").exists()

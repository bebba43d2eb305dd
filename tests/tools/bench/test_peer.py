import json

from kvtier_tools.cli.bench.peer import peer


def test_the_peer_benchmark_moves_every_block_both_ways_and_judges_the_ratio(tmp_path, capsys):
    peer(blocks=40, block_kib=16, rounds=2, out=tmp_path)
    result = json.loads((tmp_path / "peer.json").read_text())
    assert [len(speed["samples_s"]) for speed in result["speeds"].values()] == [2, 2]
    assert result["met"] == (result["ratio"] >= 0.7)
    assert "the target of 70%" in capsys.readouterr().out and (tmp_path / "peer.png").exists()

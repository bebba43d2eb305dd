import asyncio

import pytest

from kvtier_workers.service.tiers import stopping


@pytest.mark.parametrize(("wait_s", "line"), [(0, "every pending block is written"), (60, "gave up on pending blocks")])
async def test_a_stop_waits_for_pending_blocks_only_so_long_and_says_how_it_ended(monkeypatch, caplog, wait_s, line):
    monkeypatch.setattr(stopping, "FLUSH_S", 0.01 if wait_s else 60)
    with caplog.at_level("INFO"):
        async with stopping.bounded_flush():
            await asyncio.sleep(wait_s)
    assert len(caplog.messages) == 1 and line in caplog.messages[0]

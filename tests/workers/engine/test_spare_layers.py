"""A group's page may be smaller than its slot. The rest must not carry older KV off the device."""

import os

import torch

from kvtier.core.groups import PARTIAL, group_of
from kvtier.core.sampling import Sampling
from kvtier.runtime.host_memory import create_host_file
from kvtier.store.messages import Grant, Offer
from tests.tiny import save_model
from tests.workers.real_engine import RealEngine

LAYERS = ["sliding_attention"] * 3 + ["full_attention"] * 2  # so the second window group has one layer of two
HOST_SLOTS = 64


def test_the_spare_layers_of_a_page_reach_the_host_as_zeros(tmp_path):
    folder = save_model(tmp_path / "model", "gemma3_text", num_hidden_layers=len(LAYERS), layer_types=LAYERS)
    real = RealEngine(folder, tmp_path, device_tokens=128)
    size_bytes, sent, pages = real.loaded.cache.block_bytes, [], {}
    os.ftruncate(fd := create_host_file(), HOST_SLOTS * size_bytes)
    engine = real.engine = real.setup.attach(fd, HOST_SLOTS)
    real.setup._pool.fill_(1.5)  # an earlier tenant's KV
    real.submit(list(range(7)), Sampling(max_tokens=20))  # for a full block it would ask the store, and there is none
    real.collect = lambda: sent.extend(engine.take_messages())
    real.settle()
    for offer in [message for message in sent if isinstance(message, Offer)]:
        slots = [pages.setdefault(block.key, len(pages)) for block in offer.blocks]
        engine.handle(Grant(offer.offer_id, offer.offer_id, list(range(len(slots))), slots, last=True), 0.0)
    while engine.transfers.busy:
        engine.plan(0.0, 0.0)
    data = bytearray(os.pread(fd, HOST_SLOTS * size_bytes, 0))
    host = torch.frombuffer(data, dtype=torch.uint8).view(HOST_SLOTS, 2, -1)
    os.close(fd)
    filled = {(group_of(key) & ~PARTIAL, *host[slot].any(1).tolist()) for key, slot in pages.items()}
    assert filled == {(0, True, True), (1, True, True), (2, True, False)}

"""The random traffic of `test_properties`, on models with groups. Every step checks each page that it would read."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.groups import STATE, window
from kvtier_workers.engine.groups.paging import Paging
from tests.workers.ahead_rig import AheadRig
from tests.workers.engine.test_properties import ImpatientRig, check_random_traffic
from tests.workers.rig import BLOCK, Rig

PAGINGS = [
    Paging((window(6, BLOCK),) * 2),
    Paging((window(3, BLOCK), window(12, BLOCK))),
    Paging((STATE,) * 3),
    Paging((window(6, BLOCK), STATE)),
    Paging(spine=window(4, BLOCK)),
    Paging(spine=window(9, BLOCK)),
]
SHAPES = {
    "paging": st.sampled_from(PAGINGS),
    "chunk_blocks": st.integers(1, 3),
    "blocks": st.integers(2, 12),
    "spare_pages": st.sampled_from([0, 0, 3, 20]),
    "disk": st.sampled_from([0, 3, 10, 120]),
    "staging": st.booleans(),
    "batch_tokens": st.integers(1, 24),
    "failure_rate": st.sampled_from([0.0, 0.2]),
    "kind": st.sampled_from([Rig, ImpatientRig, AheadRig]),
    "seed": st.integers(),
}


def rig_for(kind, paging, chunk_blocks, blocks, spare_pages, failure_rate, **shape):
    """Without spare pages, its pool has just room for the longest sequence."""
    paging = replace(paging, chunk_blocks=chunk_blocks)
    rig = kind(paging.pages(blocks) + spare_pages, context=blocks * BLOCK, paging=paging, **shape)
    rig.disk_failure_rate = rig.wire.failure_rate = failure_rate
    return rig


@settings(max_examples=30)
@given(host=st.integers(0, 48), **SHAPES)
def test_random_traffic_reads_no_wrong_page_and_loses_none(**shape):
    check_random_traffic([rig_for(**shape)], shape["blocks"] * BLOCK)


@settings(max_examples=6)
@given(hosts=st.tuples(st.integers(1, 48), st.integers(1, 48)), **SHAPES)
def test_nor_does_it_between_two_peers(hosts, **shape):
    rigs = [rig_for(host=host, **shape) for host in hosts]
    for rig, other in (rigs, rigs[::-1]):
        rig.wire.peers["peer"] = other
    check_random_traffic(rigs, shape["blocks"] * BLOCK)

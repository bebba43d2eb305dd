from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier_router.request import Chat, Request
from kvtier_router.tenancy.switch import CacheSwitch


def chat(*turns, **options):
    messages = [{"role": "system", "content": "shared"}, *({"role": "user", "content": str(turn)} for turn in turns)]
    return Request("", Chat(messages), Sampling(1), [], "", **options)


def treated(percent, *later_turns):
    decisions = [CacheSwitch(percent=percent).decide("acme", chat(number, *later_turns)) for number in range(2000)]
    assert set(decisions) <= {(CacheMode.ON, "treatment"), (CacheMode.OFF, "control")}
    return {number for number, (mode, _) in enumerate(decisions) if mode == CacheMode.ON}


def test_a_rollout_takes_its_share_keeps_conversations_whole_and_only_grows():
    assert 540 < len(treated(30)) < 660
    assert set() == treated(0) < treated(30) == treated(30, "a second turn") < treated(60)


def test_requests_with_one_routing_hint_share_a_group():
    assert (
        len({CacheSwitch(percent=50).decide("acme", chat(number, routing_hint="user-7")) for number in range(50)}) == 1
    )


def test_a_request_can_only_make_the_mode_stricter():
    assert CacheSwitch(CacheMode.READ_ONLY).decide("acme", chat(1)) == (CacheMode.READ_ONLY, None)
    assert CacheSwitch(percent=50).decide("acme", chat(1, cache_mode=CacheMode.OFF)) == (CacheMode.OFF, None)

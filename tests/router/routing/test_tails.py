from kvtier.core.blocks import Peer, Tier
from kvtier.core.groups import partial_key
from kvtier.core.keys import Key, pack_tokens
from kvtier_router.routing.policy import choose
from kvtier_router.routing.tails import tail_key, with_peer_tail
from tests.router.routing.test_policy import INDEX, KEYS, TOKENS, worker

ROOT = Key(bytes(32))
PROMPT = list(range(TOKENS))


def test_of_equal_workers_the_one_with_the_prompts_partial_block_wins_and_is_expected_to_hit_it():
    for keys, prompt in ((KEYS, PROMPT), ([], PROMPT[:20])):
        other, holder = worker("other", 100), worker("holder", 100)
        holder.mirror.apply(tail := tail_key(ROOT, keys, pack_tokens(prompt), 32), Tier.HOST)
        choice = choose(INDEX, [other, holder], [*keys, tail], len(prompt), 32)
        assert (choice.worker, choice.cached_tokens) == (holder, len(prompt) - 1)


def test_a_peer_is_named_with_the_longest_partial_block_that_the_prompt_goes_on_from():
    source = worker("source", 90, Tier.HOST, peers=True)
    for tokens in (PROMPT[2880:2885], PROMPT[2880:2897], [*PROMPT[2880:2900], 0]):
        source.mirror.apply(partial_key(KEYS[89], pack_tokens(tokens)), Tier.HOST)
    choice = choose(INDEX, [worker("empty", peers=True)], KEYS, TOKENS, 32, sources=[source])
    assert with_peer_tail(choice, [source], KEYS, pack_tokens(PROMPT), 32).peer == Peer("source:1", 90, True, 17)


def test_a_peers_partial_block_ends_before_the_token_that_a_draft_reads_ahead():
    source = worker("source", 90, Tier.HOST, peers=True)
    source.mirror.apply(partial_key(KEYS[89], pack_tokens(PROMPT[2880:2912])), Tier.HOST)
    choice = choose(INDEX, [worker("empty", peers=True)], KEYS, TOKENS, 32, sources=[source])
    assert with_peer_tail(choice, [source], KEYS, pack_tokens(PROMPT), 32, lookahead=1).peer.partial_tokens == 31

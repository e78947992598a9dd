"""Generation with the sharded cache."""

import copy

import pytest
import tiny
import torch
from ranks import assert_same_on_all_ranks, on_ring
from tiny import TOKENS, assert_near
from transformers import DynamicCache

import ring_attention as ra


def check_ways_to_generate(ring):
    plain, split = tiny.pair(ring, "gemma2")
    right_padded = (torch.arange(TOKENS) < torch.tensor([[20], [TOKENS]])).long()
    for options in (
        {"num_beams": 3},
        {"prefill_chunk_size": 5},
        {"use_cache": False},
        {"attention_mask": right_padded},
        {"max_new_tokens": 80},
    ):
        got = tiny.assert_generates_alike(plain, split, **options)
    assert [layer.get_seq_length() for layer in got.cache.layers] == [TOKENS + 79] * 2

    # A page has 16 tokens of each rank, with 2 K/V heads of 8. Beams share those of their prompt.
    ids, page = tiny.tokens(size=1).repeat(1, 20), 16 * 2 * (8 + 8) * 4
    got = split.generate(ids, num_beams=4, max_new_tokens=3, return_dict_in_generate=True)
    windowed, whole = (layer.pages.nbytes // page for layer in got.cache.layers)
    assert windowed <= 2 + 2 * 4 and 10 <= whole <= 9 + 2 * 4

    plain, split = (model.eval() for model in tiny.pair(ring))
    repeating = tiny.tokens(size=1)[:, :4].repeat(1, 5)
    for ids, options in ((repeating, {"prompt_lookup_num_tokens": 3}), (repeating[:, :1], {})):
        got, want = (model.generate(ids, max_new_tokens=20, **options) for model in (split, plain))
        assert torch.equal(got, want)


def test_beams_chunks_drafts_and_gaps_give_the_tokens_of_one_process():
    on_ring(3, check_ways_to_generate)


def check_sampling(ring):
    plain, split = (model.eval() for model in tiny.pair(ring))
    options = {"do_sample": True, "max_new_tokens": 12, "num_return_sequences": 2}
    torch.manual_seed(0)
    want = [plain.generate(tiny.tokens(), **options) for _ in range(2)]
    torch.manual_seed(ring.rank)
    got = [split.generate(tiny.tokens(), **options) for _ in range(2)]
    assert_same_on_all_ranks(torch.stack(got))
    assert torch.equal(torch.stack(got), torch.stack(want))
    assert not torch.equal(*got)
    assert torch.initial_seed() == ring.rank


def test_sampling_follows_rank_0s_generator():
    on_ring(2, check_sampling)


def check_own_loop(ring):
    plain, split = (model.eval() for model in tiny.pair(ring, "mistral"))
    ids = tiny.tokens()
    want = plain(ids).logits
    with torch.inference_mode():
        prompt = split(ids[:, :7]).cache
    for cache in (copy.deepcopy(prompt), prompt):
        for start, end in ((7, 8), (8, 15), (15, 17)):
            with torch.no_grad():
                got = split(ids[:, start:end], past_key_values=cache).logits
            assert_near(ra.shards_of(split).gather(got), want[:, start:end], "the logits")

    # With gradients on, it goes on from its pages.
    got = split(ids[:, 17:], past_key_values=prompt).logits
    assert_near(ra.shards_of(split).gather(got), want[:, 17:], "the logits")
    with pytest.raises(ValueError, match="its window has dropped keys"):
        prompt.crop(-10)

    # Gradients flow back through the cache.
    for model in (plain, split):
        cache = DynamicCache()
        model(ids[:, :10], cache=cache)
        model(ids[:, 10:], cache=cache, labels=ids[:, 10:]).loss.backward()
    tiny.assert_same_gradients(split, plain)

    for call, text in [
        (lambda: split(ids, cache=plain(ids).cache), "filled by a model that is not on this ring"),
        (lambda: plain(ids, cache=prompt), "only a parallel model can use it"),
        (lambda: split(ids[:1], cache=prompt), "the cache has a batch of 2"),
        (lambda: split.generate(ids, max_new_tokens=2, cache_implementation="static"), "cache|attention"),
        (lambda: split.generate(ids, max_time=1.0), "max_time"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


def test_a_cache_can_be_kept_copied_and_continued():
    on_ring(3, check_own_loop)

"""Parallel models of transformers, against the same models on one process."""

import copy

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import assert_same_on_all_ranks, on_processes, on_ring
from tiny import TOKENS, assert_near, assert_same_gradients
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, masking_utils

import ring_attention as ra
from ring_attention._transformers import masks
from ring_attention._transformers.support import MODEL_TYPES


def check_types(ring):
    for kind in sorted(MODEL_TYPES):
        try:
            plain, split = tiny.pair(ring, kind)
            tiny.assert_trains_alike(plain, split)
            tiny.assert_generates_alike(plain, split)
        except Exception as error:
            raise AssertionError(kind) from error


def test_every_known_type_of_model_trains_and_generates_as_on_one_process():
    on_ring(3, check_types)


def check_checkpointing(ring, reentrant):
    plain, split = tiny.pair(ring, "gemma2")
    split.activation_checkpointing_enable({"use_reentrant": reentrant})
    # All the batches are planned before any is repeated.
    for model in (plain, split):
        sum(model(**batch, use_cache=False).loss for batch in tiny.batches().values()).backward()
    assert_same_gradients(split, plain)

    _, split = tiny.pair(ring, attention_dropout=0.5)
    checkpointed = copy.deepcopy(split)
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    for model in (split, checkpointed):
        torch.manual_seed(ring.rank)
        model(**tiny.batches()["plain"]).loss.backward()
    assert_same_gradients(checkpointed, split)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_batchs_plan_and_dropout(reentrant):
    on_ring(3, check_checkpointing, reentrant)


def check_rotary(ring):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 20}
    for rope in ({"rope_type": "dynamic"}, {"rope_type": "longrope", **factors}):
        rope |= {"factor": 4.0, "rope_theta": 100.0}
        plain, split = tiny.pair(ring, rope_parameters=rope, max_position_embeddings=20)
        tiny.assert_trains_alike(plain, split)
        tiny.assert_generates_alike(plain, split)


def test_rotary_scaling_follows_the_whole_sequence():
    on_ring(3, check_rotary)


def check_outputs(ring):
    plain, split = tiny.pair(ring)
    for ids in (tiny.tokens(), tiny.tokens()[:, :2]):
        got, want = (model(ids, output_hidden_states=True) for model in (split, plain))
        shards = ra.shards_of(split)
        assert got.logits.shape[1] == len(shards.positions) <= ids.shape[1] // 3 + 1
        assert torch.equal(shards.gather(shards.shard(ids)), ids)
        for ours, theirs in [(got.hidden_states[1], want.hidden_states[1]), (got.logits, want.logits)]:
            assert_near(shards.gather(ours), theirs, "an output")
            shards.gather(ours).square().mean().backward(retain_graph=True)
            theirs.square().mean().backward(retain_graph=True)
            assert_same_gradients(split, plain)

    ids, rows = tiny.tokens(), torch.tensor([[3, 3], [22, 0]])
    for keep in (1, 5, 99, torch.tensor([-1, 4]), rows, ids > 50):
        got, want = (model(ids, logits_to_keep=keep, return_dict=False)[0] for model in (split, plain))
        assert_near(got, want, f"the logits for {keep}")
        (got.square().mean() + want.square().mean()).backward()
        assert_same_gradients(split, plain)

    for options in ({"num_items_in_batch": 7}, {"shift_labels": ids.flip(1)}, {"is_causal": False}):
        got, want = (model(ids, labels=ids, **options).loss for model in (split, plain))
        assert_near(got, want, f"the loss with {options}")

    base = ra.parallelize(copy.deepcopy(plain.model), ring)
    for module in (base, split.model):
        got = module(ids).last_hidden_state
        assert_near(ra.shards_of(module).gather(got), plain.model(ids).last_hidden_state, "the base model")


def test_outputs_stay_sharded_and_any_loss_of_them_has_the_right_gradients():
    on_ring(3, check_outputs)


def check_partial_training(ring):
    plain, split = tiny.pair(ring)
    ids = tiny.tokens()
    for model in (plain, split):
        model.model.requires_grad_(False)
    tiny.assert_trains_alike(plain, split)

    embeds = plain.model.embed_tokens(ids).requires_grad_()
    got, want = (
        torch.autograd.grad(m(inputs_embeds=embeds, labels=ids).loss, embeds)[0] for m in (split, plain)
    )
    assert_near(got, want, "the gradient of inputs_embeds")
    with pytest.raises(ValueError, match=r"only this rank's part for lm_head\.weight"):
        torch.autograd.grad(split(ids, labels=ids).loss, split.lm_head.weight)


def test_a_head_alone_or_the_embeddings_can_be_trained():
    on_ring(2, check_partial_training)


class RareExpert(torch.nn.Module):
    """It adds its first weight for one word only, and never uses its second."""

    def __init__(self, embedding, word):
        super().__init__()
        self.embedding, self.word = embedding, word
        self.used, self.unused = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))

    def forward(self, ids):
        chosen = (ids == self.word)[..., None]
        return self.embedding(ids) + chosen * self.used if chosen.any() else self.embedding(ids)


def check_rare_expert(ring):
    plain, split = tiny.pair(ring)
    ids = tiny.tokens()
    ids[0, 0] = 1
    for model in (plain, split):
        model.model.embed_tokens = RareExpert(model.model.embed_tokens, 1)
        model(ids, labels=ids).loss.backward()
    assert_same_gradients(split, plain)


def test_a_parameter_that_only_one_rank_uses_gets_its_gradient_on_all():
    on_ring(2, check_rare_expert)


def check_own_seeds(ring):
    split = ra.parallelize(tiny.model(seed=ring.rank), ring)
    tiny.assert_trains_alike(tiny.model(seed=0), split)
    for parameter in split.parameters():
        assert_same_on_all_ranks(parameter.grad)


def test_ranks_that_drew_different_weights_take_those_of_rank_0():
    on_ring(2, check_own_seeds)


def check_documents_by_default(ring):
    plain, split = tiny.pair(ring)
    batch = tiny.batches()["documents"]
    want = plain(**batch, use_cache=False).loss
    for training in (True, False):
        assert_near(split.train(training)(**batch).loss, want, "the loss")


def test_position_ids_pack_documents_whatever_use_cache_is():
    on_ring(2, check_documents_by_default)


def check_low_precision(ring):
    plain, split = tiny.pair(ring, initializer_range=0.05)
    batch = tiny.batches()["plain"]
    want = plain(**batch).loss
    want.backward()
    for model, autocast in ((copy.deepcopy(split).bfloat16(), False), (split, True)):
        with torch.autocast("cpu", enabled=autocast):
            got = model(**batch).loss
        got.backward()
        torch.testing.assert_close(got, want, rtol=2**-7, atol=0)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad - theirs.grad).norm() < 2**-5 * theirs.grad.norm()


def test_bfloat16_and_autocast_are_near_float32():
    on_ring(2, check_low_precision)


def check_compiled(ring):
    plain, split = tiny.pair(ring, "gemma2")
    for layer in split.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    batches = [tiny.batches()[name] for name in ("plain", "documents")]
    for model in (plain, split):
        sum(model(**batch, use_cache=False).loss for batch in batches).backward()
    assert_same_gradients(split, plain)

    plain, split = tiny.pair(ring)
    for model in (plain, torch.compile(split, backend="aot_eager")):
        for batch in batches:
            model(**batch, use_cache=False).loss.backward()
    assert_same_gradients(split, plain)


def test_a_layer_compiles_whole_and_a_model_compiles():
    on_ring(2, check_compiled)


def test_a_saved_model_loads_as_a_plain_one_and_its_twin_is_untouched(tmp_path):
    plain, ids = tiny.model(), tiny.tokens()
    twin = AutoModelForCausalLM.from_config(plain.config)
    twin.load_state_dict(plain.state_dict())
    ra.parallelize(twin, ra.Ring()).save_pretrained(tmp_path)
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, plain(ids).logits, "the logits")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("mamba", "MambaForCausalLM cannot be split over a ring: .* mix"),
        ("qwen3_next", "Qwen3NextForCausalLM .* linear_attention"),
        ("lfm2", "Lfm2ForCausalLM .* conv"),
        ("bloom", "BloomForCausalLM .* attention interface"),
        ("phimoe", "PhimoeForCausalLM .* assume_tokenwise"),
    ],
)
def test_a_model_that_may_mix_tokens_is_refused_by_name(kind, text):
    settings = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    with pytest.raises(ValueError, match=text):
        ra.parallelize(tiny.model(kind, **settings), ra.Ring())


def check_vouched(ring):
    plain = tiny.model("helium")
    split = ra.parallelize(copy.deepcopy(plain), ring, assume_tokenwise=True)
    tiny.assert_trains_alike(plain, split)
    tiny.assert_generates_alike(plain, split)


def test_a_model_that_is_vouched_for_runs():
    on_ring(2, check_vouched)


def test_what_is_not_understood_is_refused():
    ring, ids = ra.Ring(), tiny.tokens()
    _, split = tiny.pair(ring)
    either = masking_utils.or_masks(masking_utils.causal_mask_function)
    classifier = AutoModelForSequenceClassification.from_config(tiny.model().config)
    for call, text in [
        (lambda: masks.read(either, "it"), "has the part or_masks"),
        (lambda: ra.parallelize(classifier, ring), "LlamaForSequenceClassification .* head"),
        (lambda: ra.parallelize(torch.nn.Linear(1, 1), ring), "Linear, not a model of transformers"),
        (lambda: ra.parallelize(split, ring), "parallel already"),
        (lambda: ra.shards_of(split), "has not been called"),
        (lambda: split(ids[0]), rf"input_ids is \[{TOKENS}\]"),
        (lambda: split(ids, attention_mask=torch.ones(2, 1, TOKENS, TOKENS)), r"attention_mask is \[2, 1, "),
        (lambda: split(ids, labels=ids[:, 1:]), rf"labels is \[2, {TOKENS - 1}\]"),
        (lambda: split(ids, output_attentions=True), "output_attentions"),
        (lambda: split(ids, cu_seq_lens_q=torch.tensor([0, 4])), "give the documents as position_ids"),
        (lambda: split(ids.to("meta")), "input_ids is on meta"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()

    attention = split.model.layers[0].self_attn
    hook = attention.register_forward_pre_hook(lambda _, a, k: (a, k | {"indices": ids}), with_kwargs=True)
    with pytest.raises(ValueError, match=r"LlamaAttention .* its indices is not understood"):
        split(ids)
    hook.remove()
    split.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="cannot be replaced"):
        split(ids)


def fail_unevenly():
    with ra.Ring() as ring, pytest.raises(ra.CommError, match="the same batch on every rank"):
        tiny.pair(ring)[1](tiny.tokens(seed=ring.rank))

    errors = []
    for name in ("input_ids", "labels"):
        ring, batch = ra.Ring(), {"input_ids": tiny.tokens(), "labels": tiny.tokens()}
        batch[name][0, 1] = 10**6
        with pytest.raises((IndexError, ra.CommError), match="out of") as raised:
            tiny.pair(ring)[1](**batch)
        dist.barrier()
        errors.append(raised.type)
    return errors


def test_different_batches_and_a_token_that_fails_on_one_rank_are_errors_on_all():
    assert on_processes(2, fail_unevenly) == [[IndexError] * 2, [ra.CommError] * 2]

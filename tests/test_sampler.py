from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import compute_naive_chain_log_probs, compute_naive_log_probs, make_tiny_model

from zen_cot import InputError, packing, sharding
from zen_cot.data import shuffle
from zen_cot.inference import kv_cache, sampler, scoring
from zen_cot.inference.sampler import Sampling
from zen_cot.text.tokens import Tokenizer

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [20, 21, 22], [9, 9]]


@pytest.fixture(scope="module")
def model():
    """Samples an end token after about 35 tokens, so rows finish in different cache blocks."""
    return make_tiny_model(end_ids=range(0, 480, 35))


def test_greedy_cached_decoding_equals_uncached():
    model = make_tiny_model()
    completions = sampler.sample_completions(
        model, PROMPTS, Sampling(70, 0.0), np.random.default_rng(0)
    )
    predict_tokens = jax.jit(
        lambda tokens: compute_naive_log_probs(model.config, model.params, tokens).argmax(-1)
    )
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        tokens = np.pad(prompt, (0, 80 - len(prompt)))
        for index in range(len(prompt), len(prompt) + len(completion.tokens)):
            tokens[index] = predict_tokens(tokens)[index - 1]
        assert completion.tokens == tokens[len(prompt) : index + 1].tolist()
    assert max(len(completion.tokens) for completion in completions) > kv_cache.CPU_BLOCK_SIZE


@pytest.mark.parametrize(("temperature", "group_size"), [(0.6, 8), (1.0, 1)])
def test_sampler_trainer_and_naive_decoder_agree_on_log_probs(model, temperature, group_size):
    sampling = Sampling(80, temperature, group_size)
    completions = sampler.sample_completions(
        model, PROMPTS, sampling, np.random.default_rng(1), padded_prompt_count=5
    )
    tokens = [completion.tokens for completion in completions]
    assert len(set(map(len, tokens))) > len(tokens) / 2

    prompts = [prompt for prompt in PROMPTS for _ in range(group_size)]
    expected = compute_naive_chain_log_probs(
        model.config, model.params, prompts, tokens, temperature
    )
    np.testing.assert_allclose([sum(c.log_probs) for c in completions], expected, rtol=1e-5)
    segments = [
        packing.Segment(ids, {"weight": 0.0}, i // group_size) for i, ids in enumerate(tokens)
    ]
    packs = packing.pack_groups(PROMPTS, segments, packing.Layout(2, 80, 8))
    np.testing.assert_allclose(
        [x.sum() for x in scoring.compute_token_log_probs(model, packs, temperature)],
        expected,
        rtol=1e-5,
    )


@pytest.mark.parametrize("temperature", [0.6, 1.7, 0.0])
def test_per_token_log_probs_and_entropies_match_the_naive_decoder(model, temperature):
    completions = sampler.sample_completions(
        model,
        PROMPTS,
        Sampling(80, temperature, 8),
        np.random.default_rng(1),
        padded_prompt_count=5,
    )
    assert len({len(completion.tokens) for completion in completions}) > 1
    compute_log_probs = jax.jit(
        lambda tokens: compute_naive_log_probs(
            model.config, model.params, tokens, temperature or 1.0
        )
    )
    prompts = [prompt for prompt in PROMPTS for _ in range(8)]
    for prompt, completion in zip(prompts, completions, strict=True):
        sequence = [*prompt, *completion.tokens]
        log_probs_TV = np.asarray(compute_log_probs(np.pad(sequence, (0, 90 - len(sequence)))))
        log_probs_TV = log_probs_TV[len(prompt) - 1 : len(sequence) - 1]
        expected_log_probs = log_probs_TV[np.arange(len(log_probs_TV)), completion.tokens]
        expected_entropies = -(np.exp(log_probs_TV) * log_probs_TV).sum(-1)
        np.testing.assert_allclose(completion.log_probs, expected_log_probs, atol=1e-4)
        np.testing.assert_allclose(completion.entropies, expected_entropies, atol=1e-4)


def test_shared_few_shot_examples_equal_a_copy_for_each_prompt(model):
    examples = "Ava has 12 pens. So 3 + 4 = 7"
    tokenizer = Tokenizer(model.tokenizer.definition, model.tokenizer.end_ids, examples=examples)
    copied = [[*tokenizer.preamble, *prompt] for prompt in PROMPTS]
    shared, expected = (
        sampler.sample_completions(policy, prompts, Sampling(40, 1.0, 2), np.random.default_rng(1))
        for policy, prompts in [(replace(model, tokenizer=tokenizer), PROMPTS), (model, copied)]
    )
    assert [c.tokens for c in shared] == [c.tokens for c in expected]
    for actual, reference in zip(shared, expected, strict=True):
        np.testing.assert_allclose(actual.log_probs, reference.log_probs, atol=1e-4)


def test_completion_ends_with_its_first_end_id(model):
    end_ids = set(model.tokenizer.end_ids)
    completions = sampler.sample_completions(
        model, PROMPTS, Sampling(80, 0.6, 8), np.random.default_rng(2), padded_prompt_count=5
    )
    for completion in completions:
        tokens, finished = completion.tokens, completion.finished
        assert not end_ids & set(tokens[:-1])
        assert finished == (tokens[-1] in end_ids)
        assert finished or len(tokens) == 80
    assert len({c.tokens[-1] for c in completions if c.finished}) > 1
    assert {c.finished for c in completions} == {True, False}


def test_end_id_equal_to_the_padding_id_is_returned_once():
    model = make_tiny_model(end_ids=[0], vocab_size=4)
    completions = sampler.sample_completions(
        model, [[0, 1]], Sampling(60, 5.0, 3), np.random.default_rng(0)
    )
    assert all(c.finished and c.tokens.count(0) == 1 and c.tokens[-1] == 0 for c in completions)


def test_token_frequencies_match_their_probabilities(model):
    count = 20_000
    completions = sampler.sample_completions(
        model, [[4, 2]], Sampling(1, 0.6, count), np.random.default_rng(3)
    )
    observed = np.bincount([c.tokens[0] for c in completions], minlength=model.config.vocab_size)
    expected = count * np.exp(compute_naive_log_probs(model.config, model.params, [4, 2], 0.6)[-1])
    is_tested = expected > 5
    chi_squared = ((observed - expected) ** 2 / expected)[is_tested].sum()
    assert chi_squared < is_tested.sum() + 4 * np.sqrt(2 * is_tested.sum())


def test_samples_are_determined_by_seed_purpose_and_step(model):
    def sample_with_key(*key):
        return str(
            sampler.sample_completions(
                model, PROMPTS, Sampling(80, 1.0, 1), shuffle.make_rng(*key), padded_prompt_count=5
            )
        )

    assert sample_with_key(0, "a", 0) == sample_with_key(0, "a", 0)
    assert (
        len(
            {
                sample_with_key(0, "a", 0),
                sample_with_key(1, "a", 0),
                sample_with_key(0, "b", 0),
                sample_with_key(0, "a", 1),
            }
        )
        == 4
    )


def test_batch_shards_use_independent_random_streams():
    """A batch is sharded over hosts in the same way as over devices."""
    with jax.set_mesh(sharding.make_mesh(4)):
        completions = sampler.sample_completions(
            make_tiny_model(), [[3]] * 4, Sampling(9), np.random.default_rng(0)
        )
    assert len({tuple(completion.tokens) for completion in completions}) == 4


def test_decode_batch_shrinks_as_rows_finish(monkeypatch):
    model = make_tiny_model(end_ids=range(0, 480, 10))
    batch_sizes, sample_tokens = [], sampler._sample_tokens

    def record_batch_size(logits, *args):
        jax.debug.callback(lambda _: batch_sizes.append(len(logits)), logits[0, 0])
        return sample_tokens(logits, *args)

    monkeypatch.setattr(sampler, "_sample_tokens", record_batch_size)
    completions = sampler.sample_completions(
        model, PROMPTS, Sampling(200, 2.0, 8), np.random.default_rng(0)
    )
    jax.effects_barrier()
    lengths = np.array([len(completion.tokens) for completion in completions])
    assert len(batch_sizes) == lengths.max() < 200
    assert all(size <= max(4, 2 * (lengths > step).sum()) for step, size in enumerate(batch_sizes))


def test_sample_completions_rejects_lengths_above_max_positions(model):
    with pytest.raises(InputError, match="2048 positions"):
        sampler.sample_completions(model, [[1] * 2000], Sampling(100), np.random.default_rng(0))


def test_samples_are_the_same_on_every_mesh():
    """With a shared prefix, halvings, and sizes that the decoding shards do not divide."""

    def sample_tokens():
        model = make_tiny_model(end_ids=range(0, 480, 35), vocab_size=482, mlp_width=22)
        prefix = sampler.SharedPrefix([7, 8, 9], [3, 0, 2, 1], 4)
        sampling, rng = Sampling(80, 1.0, 4), np.random.default_rng(0)
        return [
            x.tokens for x in sampler.sample_completions(model, PROMPTS, sampling, rng, 0, prefix)
        ]

    expected = sample_tokens()
    assert len(set(map(len, expected))) > 8
    for mesh in [(2, 2, 1), (1, 2, 2)]:
        with jax.set_mesh(sharding.make_mesh(*mesh)):
            assert sample_tokens() == expected

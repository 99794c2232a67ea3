"""The kernels and their gradients, against autodiff of their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zen_cot.kernels import fused_attention, log_probs, plain_attention
from zen_cot.kernels.masks import Mask


def cap_logits(logits, softcap):
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def make_attention_inputs(query_count, key_count):
    """Returns queries, keys, values and a cotangent."""
    rng = np.random.default_rng(0)
    q, cotangent = rng.normal(size=(2, 2, 2, 3, query_count, 4)).astype(np.float32)
    return q, *rng.normal(size=(2, 2, 2, key_count, 4)).astype(np.float32), cotangent


def assert_matches_softmax(attend, mask, softcap):
    *inputs, cotangent = make_attention_inputs(*mask.shape[1:])

    def attend_naively(q, k, v):
        logits = cap_logits(jnp.einsum("bkgth,bksh->bkgts", q, k), softcap)
        return jnp.einsum("bkgts,bksh->bkgth", jax.nn.softmax(logits, where=mask[:, None, None]), v)

    @jax.jit(static_argnums=0)
    def compute_results(function, inputs, cotangent):
        output, vjp_fn = jax.vjp(function, *inputs)
        return output, *vjp_fn(cotangent)

    actual, expected = (compute_results(x, inputs, cotangent) for x in (attend, attend_naively))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


@pytest.mark.parametrize(
    ("query_count", "prefix_length", "softcap"), [(7, 0, None), (401, 30, None), (7, 3, 1.5)]
)
def test_blockwise_attention_matches_softmax_and_its_gradient(query_count, prefix_length, softcap):
    rng, key_count = np.random.default_rng(0), prefix_length + query_count
    mask = np.tri(query_count, key_count, prefix_length, bool) & (
        rng.random((2, 1, key_count)) < 0.7
    )
    mask |= np.eye(query_count, key_count, prefix_length, bool)
    assert_matches_softmax(
        lambda *x: plain_attention.attend_plain(*x, mask, softcap), mask, softcap
    )


def make_masks(query_count, is_packed, prefix_length, window):
    """Returns a `Mask` for two rows, and the boolean array that it stands for."""
    columns = np.arange(query_count)
    segments = np.stack([1 + (columns >= 50), 3 + (columns >= 9)]).astype(np.int32)
    distances = columns[:, None] - columns
    dense = np.stack([(distances >= 0) & (distances < (window or query_count))] * 2)
    if is_packed:
        dense &= segments[:, :, None] == segments[:, None]
    span = np.stack([segments, 5 * segments], -1) if prefix_length else None
    prefix_columns = np.arange(prefix_length)
    in_span = (segments[..., None] <= prefix_columns) & (prefix_columns < 5 * segments[..., None])
    return Mask(segments if is_packed else None, (), span), np.concatenate([in_span, dense], 2)


@pytest.mark.parametrize(
    ("kernel", "is_packed", "prefix_length", "window", "softcap"),
    [
        ("splash", True, 0, 20, 1.5),
        ("splash", False, 0, None, None),
        ("fused", False, 0, 20, None),
        ("fused", True, 30, 20, None),
        ("fused", False, 400, None, None),
    ],
)
def test_fused_attention_matches_softmax_and_its_gradient(
    monkeypatch, kernel, is_packed, prefix_length, window, softcap
):
    """The queries are padded to 2 tiles of 256, and the keys to only 3 tiles of 128."""
    monkeypatch.setattr(fused_attention, "choose_tile_sizes", lambda *_: (256, 128))
    mask, dense = make_masks(384, is_packed, prefix_length, window)
    assert_matches_softmax(
        lambda *x: fused_attention.attend_fused(kernel, *x, mask, window, softcap), dense, softcap
    )


@pytest.mark.parametrize(("prefix_length", "has_dense_mask"), [(0, False), (128, True)])
def test_splash_lowers_for_a_tpu_with_a_dense_mask_only_for_spans(prefix_length, has_dense_mask):
    mask, _ = make_masks(1024, True, prefix_length, None)
    q, k, v, _ = make_attention_inputs(1024, 1024 + prefix_length)
    gradient = jax.grad(lambda *x: fused_attention.attend_fused("splash", *x, 300).sum(), (0, 1, 2))
    text = jax.jit(gradient).trace(q, k, v, mask).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert ("x1024x1024xi1>" in text) == has_dense_mask


@pytest.mark.parametrize(
    ("is_packed", "prefix_length", "expected"),
    [
        (False, 0, {"is_causal", "local_window_size"}),
        (True, 0, {"is_causal", "mask"}),
        (True, 30, {"is_causal", "mask"}),
        (True, 400, {"mask"}),
    ],
)
def test_cudnn_receives_the_structure_of_the_mask(monkeypatch, is_packed, prefix_length, expected):
    options = {}
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, k, v, **x: options.update(x) or q
    )
    mask, _ = make_masks(100, is_packed, prefix_length, None)
    inputs = make_attention_inputs(100, 100 + prefix_length)[:3]
    jax.eval_shape(lambda *x: fused_attention.attend_fused("fused", *x, mask, 20), *inputs)
    assert {name for name, x in options.items() if x is not False} == {
        "scale",
        "implementation",
        *expected,
    }


@pytest.mark.parametrize(
    ("lengths", "device_kind", "expected"),
    [
        ((1024, 1280), "TPU v5 lite", (512, 512)),
        ((1024, 1280), "TPU v6 lite", (1024, 512)),
        ((100, 640), "TPU v4", (128, 384)),
    ],
)
def test_tile_sizes_follow_the_chip_and_limit_padding(lengths, device_kind, expected):
    assert fused_attention.choose_tile_sizes(*lengths, device_kind) == expected


@pytest.mark.parametrize("softcap", [None, 1.5])
def test_log_probs_match_log_softmax_for_every_size_of_the_last_chunk(monkeypatch, softcap):
    monkeypatch.setattr(log_probs, "_MIN_EMBEDDING_SIZE", 0)
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(1, 21, 4)), rng.normal(size=(11, 4))
    weights = rng.normal(size=(1, 21))

    def compute_chunked(hidden, table, targets):
        return log_probs.compute_log_probs(hidden, table, targets, weights, 0.7, 8, softcap)

    def compute_naively(hidden, table, targets):
        logits = cap_logits(hidden @ table.T, softcap)
        return (jax.nn.log_softmax(logits / 0.7) * jax.nn.one_hot(targets, 11)).sum(-1)

    @jax.jit(static_argnums=0)
    def compute_results(function, targets, cotangent):
        output, vjp_fn = jax.vjp(lambda *x: function(*x, targets), hidden, table)
        return output, *vjp_fn(cotangent)

    for target_count in range(22):
        targets = np.where(rng.permutation(21) < target_count, rng.integers(11, size=21), -1)[None]
        cotangent = weights + rng.integers(2, size=21)  # Partly as expected.
        actual, expected = (
            compute_results(x, targets, cotangent) for x in (compute_chunked, compute_naively)
        )
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-4)

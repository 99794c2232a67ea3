import numpy as np
import pytest

from zen_cot import packing
from zen_cot.packing import Layout, Segment


@pytest.mark.parametrize("seed", range(30))
def test_pack_groups_round_trips_tokens_and_stores_each_prompt_once(seed):
    rng = np.random.default_rng(seed)
    prompts = [
        rng.integers(99, size=rng.integers(1, 30)).tolist() for _ in range(rng.integers(1, 9))
    ]
    completions = [
        Segment(
            rng.integers(99, size=rng.integers(1, 50)).tolist(),
            {"weight": rng.normal()},
            prompt,
            after=rng.integers(len(prompts[prompt])) or None,
        )
        for prompt in rng.integers(len(prompts), size=rng.integers(1, 20))
    ]
    layout = Layout(*rng.integers(1, [4, 70, 50]).tolist())
    packs = packing.pack_groups(prompts, completions, layout)
    microbatches = [batch for pack in packs for batch in pack.microbatches]
    for batch in microbatches:
        max_length = np.bincount(batch.segments.ravel())[1:].max()
        assert len(batch.tokens) == layout.rows
        assert batch.tokens.shape[1] <= max(layout.width, 2 * max_length)

    def unpack_field(get_field):
        return packing.unpack_outputs(microbatches, [get_field(batch) for batch in microbatches])

    for completion, tokens, positions, targets, weights in zip(
        completions,
        unpack_field(lambda batch: batch.tokens),
        unpack_field(lambda batch: batch.positions),
        unpack_field(lambda batch: batch.fields["target"]),
        unpack_field(lambda batch: batch.fields["weight"]),
        strict=True,
    ):
        sequence = np.array([*prompts[completion.prompt][: completion.after], *completion.tokens])
        assert targets.tolist() == completion.tokens == sequence[positions + 1].tolist()
        assert tokens.tolist() == sequence[positions].tolist()
        np.testing.assert_allclose(weights, completion.fields["weight"], rtol=1e-6)

    used_prompts = {completion.prompt for completion in completions}
    assert sum((pack.prompts.segments < 0).sum() for pack in packs) == sum(
        len(prompts[i]) - 1 for i in used_prompts
    )
    for prompt_batch, pack_microbatches in packs:
        for batch in pack_microbatches:
            assert (batch.fields["target"][batch.segments == 0] == packing.NO_TARGET).all()
            for row, column in np.argwhere(batch.segments):
                completion = completions[batch.segments[row, column] - 1]
                span = slice(*batch.prompt_span[row, column])
                attended = prompt_batch.tokens[batch.prompt_row[row], span]
                assert attended.tolist() == prompts[completion.prompt][: completion.after][:-1]


def test_pack_sequences_leaves_little_padding():
    lengths = np.random.default_rng(0).integers(20, 256, size=200)
    (pack,) = packing.pack_sequences([Segment([1] * length) for length in lengths], Layout(2, 256))
    assert np.mean([batch.segments > 0 for batch in pack.microbatches]) > 0.93


def test_pack_groups_matches_the_example_in_the_module_docstring():
    completions = [Segment(list(b"xyz")), Segment(list(b"uv")), Segment(list(b"w"), prompt=1)]
    prompts = [list(b"abc"), list(b"de")]
    ((prompt_batch, (batch,)),) = packing.pack_groups(prompts, completions, Layout(1, 7, 4))
    assert prompt_batch.tokens.tolist() == [[*b"abd", 0]]
    assert prompt_batch.positions.tolist() == [[0, 1, 0, 0]]
    assert batch.tokens.tolist() == [[*b"cxycue", 0]]
    assert batch.fields["target"].tolist() == [[*b"xyzuvw", packing.NO_TARGET]]
    assert batch.positions.tolist() == [[2, 3, 4, 2, 3, 1, 0]]
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 3, 0]]
    assert batch.prompt_span.tolist() == [[[0, 2]] * 5 + [[2, 3], [0, 0]]]


@pytest.mark.parametrize("seed", range(20))
def test_inline_prompts_and_trimmed_microbatches_keep_every_context(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(99, size=rng.integers(1, 30)).tolist() for _ in range(6)]
    completions = [
        Segment(rng.integers(99, size=rng.integers(1, 70)).tolist(), {}, prompt)
        for prompt in rng.integers(len(prompts), size=9)
    ]
    layout = Layout(int(rng.integers(1, 4)), 64, 32, prompt_rows=1, trims_padding=True)
    packs = packing.pack_groups(prompts, completions, layout, inline=True)
    assert packs[-1].prompts is None
    for prompt_batch, microbatches in packs:
        for batch in microbatches:
            for row, column in np.argwhere(batch.segments > 0):
                prompt = prompts[completions[batch.segments[row, column] - 1].prompt]
                start, stop = batch.prompt_span[row, column]
                source = (
                    prompt_batch.tokens[batch.prompt_row[row]]
                    if prompt_batch
                    else batch.tokens[row]
                )
                assert source[start:stop].tolist() == prompt[:-1]
                assert prompt_batch or stop <= column
    microbatches = [batch for pack in packs for batch in pack.microbatches]
    targets = packing.unpack_outputs(microbatches, [x.fields["target"] for x in microbatches])
    assert [x.tolist() for x in targets] == [x.tokens for x in completions]


@pytest.mark.parametrize(
    ("rows", "lengths", "expected"),
    [
        (1, [256], (1, 256)),
        (1, [257], (1, 512)),
        (1, [513], (1, 640)),
        (1, [2049], (1, 3072)),
        (4, [100, 500], (2, 512)),
        (4, [100, 100, 100], (4, 512)),
    ],
)
def test_trimmed_microbatch_shapes_match_worked_examples(rows, lengths, expected):
    assert Layout(rows, 512, trims_padding=True).fit_microbatch(lengths) == expected

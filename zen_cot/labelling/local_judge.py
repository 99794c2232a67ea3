"""A local model as the judge: computes the verdict probabilities in one forward pass per chain."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zen_cot import packing
from zen_cot.inference import scoring
from zen_cot.kernels.softcap import apply_softcap
from zen_cot.labelling import judge
from zen_cot.labelling.judge import NO, YES
from zen_cot.models import pretrained
from zen_cot.models.attention import Prefix
from zen_cot.models.networks import Model, Network, Params
from zen_cot.packing import Layout, PackedBatch, Segment
from zen_cot.runtime.storage import Source

_LAYOUT = Layout(rows=1, width=192, prompt_width=1024)


def load_judge(source: Source) -> "ModelJudge":
    """Loads a model with its chat template, if it has one, and with thinking disabled."""
    model = pretrained.load_policy(source, "{problem}\nAnswer:")
    if template := pretrained.read_chat_template(source):
        tokenizer = model.tokenizer.with_prompt(template.disable_thinking())
        model = dataclasses.replace(model, tokenizer=tokenizer)
    return ModelJudge(model)


@dataclasses.dataclass(frozen=True)
class ModelJudge:
    model: Model

    def __call__(self, chains: Sequence[Sequence[str]]) -> list[list[float | None]]:
        tokenizer = self.model.tokenizer
        yes_ids = {tokenizer.encode(text)[0] for text in (YES, f" {YES}")}
        no_ids = {tokenizer.encode(text)[0] for text in (NO, f" {NO}")}
        # A tokenizer may encode the space as a token of its own.
        yes_ids, no_ids = yes_ids - no_ids, no_ids - yes_ids
        think_id = tokenizer.encode("<think>")[0]
        prefixes: list[list[int]] = []
        branches = []
        for questions in filter(None, chains):
            prompts = [tokenizer.encode_prompt(question) for question in questions]
            self.model.config.check_length(len(prompts[-1]))
            for ids in prompts:
                shared_count = packing.count_shared_tokens(ids, prompts[-1])
                # The appended token makes the question's last token an input.
                tokens = [*ids[shared_count:], think_id]
                targets = [packing.NO_TARGET] * (len(tokens) - 1) + [think_id]
                fields = {"target": np.array(targets), "weight": 0.0}
                branches.append(Segment(tokens, fields, len(prefixes), shared_count))
            prefixes.append(prompts[-1])
        if not branches:
            return [[] for _ in chains]
        packs = packing.pack_groups(prefixes, branches, _LAYOUT)
        token_ids = np.array([think_id, *yes_ids, *no_ids])
        outputs = scoring.start_forward(self.model, packs, _compute_probabilities, token_ids)()
        verdicts = (_read_verdict(output[-1], len(yes_ids)) for output in outputs)
        return [[next(verdicts) for _ in questions] for questions in chains]


def _read_verdict(probabilities: np.ndarray, yes_count: int) -> float | None:
    """`probabilities` are those of `<think>`, of `yes_count` Yes tokens, and of the No tokens."""
    think, yes, no = (float(part.sum()) for part in np.split(probabilities, [1, 1 + yes_count]))
    return judge.normalize_verdict(yes, no) if yes + no > think else None


@jax.jit(static_argnums=0)
def _compute_probabilities(
    network: Network, params: Params, rows: PackedBatch, prefix: Prefix, token_ids: Array
) -> Array:
    """Returns the probabilities of `token_ids`, where the target is `token_ids[0]`."""

    def compute_outputs(module: Network) -> Array:
        output = module.compute_hidden_states(rows, prefix)
        logits_BTK = output.hidden_BTD @ module.decoder.get_unembedding()[token_ids].T
        logits_BTK = apply_softcap(logits_BTK.astype(jnp.float32), module.config.logit_softcap)
        # The chunked loss normalizes over the vocabulary without materializing all logits.
        log_probs_BT = module.predict_targets(output, rows).log_probs_BT
        return jnp.exp(logits_BTK - logits_BTK[..., :1] + log_probs_BT[..., None])

    return network.run(params, method=compute_outputs)

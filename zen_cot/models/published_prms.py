"""Converts a published PRM's tensors and input format to a `Model`."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from zen_cot.errors import InputError
from zen_cot.models import networks
from zen_cot.models.hugging_face import hf_weights
from zen_cot.models.hugging_face.weight_files import Tensor
from zen_cot.models.networks import Model, Params
from zen_cot.text.chains import Chain
from zen_cot.text.step_templates import StepEncoder, StepTemplate, encode_single_token

_UNEMBEDDING, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def build_model(
    metadata: Model,
    step_template: StepTemplate,
    layers: Mapping[str, str],
    tensors: dict[str, Tensor],
) -> Model:
    """`metadata` has the config and the tokenizer. `layers` is that of `PrmFormat`."""
    encoder = StepEncoder(metadata.tokenizer, step_template)
    encoder.encode_chain(Chain(("a", "b"), None))  # Raises if the tokenizer lacks a needed token.
    head = {module: _convert_layer(name, tensors) for module, name in layers.items()}
    head = head or {"step_label": _select_sign_rows(metadata, tensors)}
    width = metadata.config.width
    for module, name in layers.items():
        expected_shape = (width, 2 if module == "step_label" else width)
        if head[module]["kernel"].shape != expected_shape:
            raise InputError(f"{name}.weight does not have the shape {expected_shape[::-1]}")
    # No score needs the vocabulary's logits, so their matrix is not loaded.
    tensors.pop(_UNEMBEDDING, None)
    config = dataclasses.replace(metadata.config, tied_embeddings=True)
    decoder = hf_weights.decoder_from_tensors(config, tensors.items())
    return dataclasses.replace(
        metadata,
        network=networks.find_prm_type(head, is_binary=True)(config),
        params={"decoder": decoder, **networks.shard_params(config, head)},
        scores_answer=False,
        step_encoder=encoder,
    )


def _convert_layer(name: str, tensors: dict[str, Tensor]) -> Params:
    """Removes a linear layer from `tensors`. One output z becomes the two logits (0, z)."""
    if f"{name}.weight" not in tensors:
        raise InputError(f"{name}.weight is missing from the weight files")
    weight = np.array(tensors.pop(f"{name}.weight"), np.float32, ndmin=2)
    bias = np.array(tensors.pop(f"{name}.bias", np.zeros(len(weight))), np.float32)
    if bias.shape != weight.shape[:1]:
        raise InputError(f"{name}.bias does not have one value for each row of {name}.weight")
    if len(weight) == 1:
        weight, bias = (np.concatenate([np.zeros_like(x), x]) for x in (weight, bias))
    return {"kernel": weight.T, "bias": bias}


def _select_sign_rows(metadata: Model, tensors: Mapping[str, Tensor]) -> Params:
    """Returns the language model's head for the tokens `-` and `+` alone."""
    is_tied = metadata.config.tied_embeddings and _UNEMBEDDING not in tensors
    if (name := _EMBEDDING if is_tied else _UNEMBEDDING) not in tensors:
        raise InputError(f"{name} is missing from the weight files")
    ids = (encode_single_token(metadata.tokenizer, sign) for sign in "-+")
    rows = np.concatenate([np.array(tensors[name][i : i + 1], np.float32) for i in ids])
    return {"kernel": rows.T, "bias": np.zeros(2, np.float32)}

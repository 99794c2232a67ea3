"""Small models, and a naive decoder that shares no code with the one under test."""

import contextlib
import dataclasses
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import pytest

import zen_cot
from zen_cot.models import networks
from zen_cot.models.config import DecoderConfig
from zen_cot.tasks.synthetic import base_corpus
from zen_cot.text.tokens import Tokenizer

PUBLISHED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared/data"
needs_published_data = pytest.mark.skipif(
    not PUBLISHED_DATA_DIRECTORY.exists(), reason="needs published data"
)

TOKENIZER = base_corpus.make_tokenizer()
TINY_DECODER_CONFIG = DecoderConfig(
    base_corpus.VOCAB_SIZE, width=16, layers=2, heads=4, kv_heads=2, head_dim=8, mlp_width=24
)


def make_tiny_model(network_type=networks.Policy, seed=0, end_ids=TOKENIZER.end_ids, **overrides):
    """Returns a model whose weights are all random, including heads and norm scales."""
    network = network_type(dataclasses.replace(TINY_DECODER_CONFIG, **overrides))
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: networks.init_params(network, jax.random.key(0)))
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)
    tokenizer = Tokenizer(TOKENIZER.definition, end_ids)
    return networks.Model(network, networks.shard_params(network.config, params), tokenizer)


def compute_naive_log_probs(config, params, tokens, temperature=1.0):
    """Returns [tokens, vocabulary] for one unpacked qwen3 sequence, with no cache or chunks."""
    weights, head_dim, token_count = params["decoder"], config.head_dim, len(tokens)
    rotation = jnp.exp(
        1j
        * jnp.arange(token_count)[:, None]
        / config.rope_theta ** (jnp.arange(0, head_dim, 2) / head_dim)
    )

    def apply_rms_norm(x, scale):
        return scale * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)

    def apply_rope(x):
        z = (x[:, : head_dim // 2] + 1j * x[:, head_dim // 2 :]) * rotation
        return jnp.concatenate([z.real, z.imag], -1)

    x = weights["embedding"][jnp.asarray(tokens)]
    for i in range(config.layers):
        qkv = (apply_rms_norm(x, weights["attention_norm"][i]) @ weights["qkv"][i]).reshape(
            token_count, config.kv_heads, -1, head_dim
        )
        heads = []
        for *queries, key, value in qkv.transpose(1, 2, 0, 3):
            for query in queries:
                scores = (
                    apply_rope(apply_rms_norm(query, weights["q_norm"][i]))
                    @ apply_rope(apply_rms_norm(key, weights["k_norm"][i])).T
                )
                heads.append(
                    jax.nn.softmax(scores / head_dim**0.5, where=jnp.tri(token_count, dtype=bool))
                    @ value
                )
        x = x + jnp.concatenate(heads, -1) @ weights["attention_out"][i]
        h = apply_rms_norm(x, weights["mlp_norm"][i])
        x = x + (jax.nn.silu(h @ weights["gate"][i]) * (h @ weights["up"][i])) @ weights["down"][i]
    return jax.nn.log_softmax(
        apply_rms_norm(x, weights["final_norm"]) @ weights["unembedding"].T / temperature
    )


def compute_naive_chain_log_probs(config, params, prompts, completions, temperature=1.0):
    """Returns each completion's log-probability, computed with no shared prefix."""
    width = max(len(p) + len(c) for p, c in zip(prompts, completions, strict=True))
    tokens, completion_mask = np.zeros((2, len(prompts), width), np.int32)
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        end = len(prompt) + len(completion)
        tokens[row, :end], completion_mask[row, len(prompt) : end] = [*prompt, *completion], 1
    compute_batch = jax.jit(
        jax.vmap(lambda p, t: compute_naive_log_probs(config, p, t, temperature), (None, 0))
    )
    target_log_probs = jnp.take_along_axis(
        compute_batch(params, tokens)[:, :-1], tokens[:, 1:, None], -1
    )[..., 0]
    return (target_log_probs * completion_mask[:, 1:]).sum(-1)


@contextlib.contextmanager
def serve_http(handler):
    """Yields the URL of a loopback HTTP server that uses `handler`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def flatten_arrays(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(tree))])


def make_tiny_config(model, **overrides):
    """Returns the quickstart config, reduced to run in seconds on one device."""
    fields = {
        "model": str(model),
        "seed": 1,
        "prm.trunk": "",
        "mesh.data": 1,
        "max_new_tokens": 24,
        "data.synthetic.max_steps": 3,
        "scratchpad.problems": 4,
        "prm.corpus_problems": 2,
        "prm.policy_problems": 1,
        "vcot.reward": "sum",  # `bounded` gives random text zero reward, hence no gradient.
        "vcot.baseline": "value",
        "vcot.problems": 2,
        "vcot.group_size": 2,
        "evaluation.problems": 3,
        "evaluation.max_new_tokens": 24,
        **{f"{stage}.steps": 3 for stage in ("scratchpad", "prm", "vcot")},
        **{f"{stage}.rows": 1 for stage in ("scratchpad", "prm", "vcot")},
        **{f"{stage}.optimizer.name": "adamw" for stage in ("scratchpad", "prm", "vcot")},
    }
    return zen_cot.load_config("quickstart", fields | overrides)


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives one entry per XLA compilation."""
    compilations = []

    def record_event(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def write_gsm8k(directory, start="", newline="\n"):
    directory.mkdir()
    for split, numbers in {"train": range(20), "test": range(19, 23)}.items():
        rows = [
            {
                "question": f"What is {n}\u2028doubled?",
                "answer": f"{n}*2 = <<{n}*2={2 * n}>>{2 * n}\n#### {2 * n}",
            }
            for n in numbers
        ]
        text = start + "".join(json.dumps(row, ensure_ascii=False) + newline for row in rows)
        (directory / f"{split}.jsonl").write_bytes(text.encode())
    return f"gsm8k:{directory}"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run_cli(*arguments, **options):
    return subprocess.run(
        [Path(sys.executable).with_name("zen-cot"), *arguments],
        capture_output=True,
        text=True,
        **options,
    )


def load_flat_weights(workdir, stage):
    return flatten_arrays(
        (zen_cot.load_prm if stage == "prm" else zen_cot.load_policy)(workdir / stage).params
    )


def read_metrics(workdir, stage):
    lines = (workdir / stage / "metrics.jsonl").read_text().splitlines()
    return [
        {key: value for key, value in json.loads(line).items() if key != "seconds"}
        for line in lines
    ]


def execute_notebook(name, **parameters):
    """Runs the notebook in a real kernel with `parameters` overridden, and returns its outputs."""
    notebook = nbformat.read(Path(__file__).parents[1] / f"colabs/{name}.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    assert all(f"\n{parameter} = " in cell.source for parameter in parameters)
    cell.source += f"\nglobals().update({parameters!r})"
    nbclient.execute(notebook, timeout=600)
    return [
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if "data" in output
    ]

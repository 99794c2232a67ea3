"""Times one job on Tunix. Runs in the environment of tunix-requirements.txt."""

import functools
import json
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
from jax_clock import Clock, measure_time
from peer_protocol import (
    Result,
    Work,
    compute_substring_rewards,
    find_largest_divisor,
    get_end_ids,
    serve_job,
)
from tunix.generate import sampler
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.rl import function_registry, rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

# This schedule makes the backward pass faster, in about two thirds of the memory.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
# With no accelerator plugin, selecting the CPU prevents JAX from probing for a cloud TPU.
if not metadata.entry_points(group="jax_plugins"):
    jax.config.update("jax_platforms", "cpu")

ON_CPU = jax.default_backend() == "cpu"
SAMPLE_BATCH_SIZE = 64 if ON_CPU else 256
MICROBATCH_TOKENS = 4096 if ON_CPU else 16384
# Chunking also skips the logits of the prompt's positions.
LOGIT_CHUNK_SIZE = 64


def load_tokenizer(work: Work) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    # Tunix puts a start token before every prompt if the tokenizer names one.
    tokenizer.bos_token = None
    # It also masks the pad token wherever it occurs, so that must not be the chat's end of turn.
    tokenizer.pad_token = str(tokenizer.added_tokens_decoder[max(tokenizer.added_tokens_decoder)])
    return tokenizer


def load_model(work: Work, mesh: jax.sharding.Mesh) -> Any:
    directory = work["model"]
    if not Path(directory).is_dir():
        directory = huggingface_hub.snapshot_download(
            directory, allow_patterns=["config.json", "model*"]
        )
    hf_config = json.loads(Path(directory, "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=hf_config["num_hidden_layers"],
        vocab_size=hf_config["vocab_size"],
        embed_dim=hf_config["hidden_size"],
        hidden_dim=hf_config["intermediate_size"],
        num_heads=hf_config["num_attention_heads"],
        head_dim=hf_config.get("head_dim")
        or hf_config["hidden_size"] // hf_config["num_attention_heads"],
        num_kv_heads=hf_config["num_key_value_heads"],
        rope_theta=hf_config.get("rope_parameters", hf_config)["rope_theta"],
        norm_eps=hf_config["rms_norm_eps"],
        weight_tying=hf_config["tie_word_embeddings"],
    )
    # Tunix's llama ignores its config's rope_theta, and would use 1,000,000.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    dtype = jax.numpy.dtype(work["dtype"])
    return llama_params.create_model_from_safe_tensors(directory, config, mesh, dtype)


def make_single_device_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))


def get_max_prompt_length(tokenizer: Any, prompts: list[str]) -> int:
    """By default, Tunix would pad prompts to a power of two."""
    return max(len(tokenizer.encode(prompt)) for prompt in prompts)


def count_sampled_tokens(completions: list[Any], work: Work) -> int:
    """Tunix strips the end token from a completion."""
    return sum(min(len(tokens) + 1, work["max_new_tokens"]) for tokens in completions)


def build_result(units: int, clock: Clock, **settings: Any) -> Result:
    return {
        "version": f"tunix {metadata.version('google-tunix')}, jax {jax.__version__}",
        "units": units,
        "seconds": clock.seconds,
        "compile_seconds": clock.compile_seconds,
        "settings": {
            "sampler": "vanilla",
            "device": jax.default_backend(),
            "xla_flags": os.environ["XLA_FLAGS"],
            **settings,
        },
    }


def time_sampling(work: Work) -> Result:
    tokenizer, model = load_tokenizer(work), load_model(work, make_single_device_mesh())
    sorted_prompts = sorted(work["prompts"], key=lambda prompt: len(tokenizer.encode(prompt)))
    rows = [prompt for prompt in sorted_prompts for _ in range(work["group_size"])]
    units = 0
    with measure_time() as clock:
        for offset in range(0, len(rows), SAMPLE_BATCH_SIZE):
            batch = rows[offset : offset + SAMPLE_BATCH_SIZE]
            width = get_max_prompt_length(tokenizer, batch)
            cache = sampler.CacheConfig(
                cache_size=width + work["max_new_tokens"],
                num_layers=model.config.num_layers,
                num_kv_heads=model.config.num_kv_heads,
                head_dim=model.config.head_dim,
            )
            output = sampler.Sampler(model, tokenizer, cache)(
                batch,
                work["max_new_tokens"],
                max_prompt_length=width,
                eos_tokens=get_end_ids(tokenizer, work),
                temperature=1.0,
                top_p=1.0,  # Without it the sampler is greedy.
                seed=work["seed"] + offset,
            )
            units += count_sampled_tokens(output.tokens, work)
    return build_result(units, clock, batch=min(SAMPLE_BATCH_SIZE, len(rows)))


class RecordingEngine(rl_cluster.RLEngine):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.completions: list[Any] = []

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        output = super().generate(*args, **kwargs)
        self.completions += output.tokens
        return output


def make_split_grpo_config(group_size: int, part_size: int) -> Any:
    """GRPO over whole groups, whose parts Tunix trains on as if each had a separate prompt.

    Its smallest microbatch is one prompt's samples. With long prompts a whole group fits in memory
    only with remat, which is slower than this.
    """
    estimate_advantages = function_registry.get_advantage_estimator("grpo")

    @function_registry.register_advantage_estimator("whole_groups")
    def estimate_group_advantages(rewards: Any, num_generations: int) -> Any:
        return estimate_advantages(rewards, group_size)

    return grpo_learner.GRPOConfig(
        num_generations=part_size, advantage_estimator="whole_groups", beta=0.0
    )


def time_rl_step(work: Work) -> Result:
    tokenizer, mesh = load_tokenizer(work), make_single_device_mesh()
    prompt_width = max(get_max_prompt_length(tokenizer, step) for step in work["prompts"])
    width = prompt_width + work["max_new_tokens"]
    group_size = work["group_size"]
    max_microbatch_rows = max(MICROBATCH_TOKENS // width, 2)
    part_size = find_largest_divisor(group_size, max_microbatch_rows)
    if part_size == 1:  # Tunix rejects one sample per prompt.
        part_size = group_size
    parts_per_group = group_size // part_size
    part_count = len(work["prompts"][0]) * parts_per_group
    microbatch = find_largest_divisor(part_count, max_microbatch_rows // part_size)
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        gc_collect_after_weight_sync=False,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adamw(work["learning_rate"]),
            max_steps=len(work["prompts"]),
            eval_every_n_steps=len(work["prompts"]) + 1,
            mini_batch_size=part_count,
            rollout_micro_batch_size=part_count,
            train_micro_batch_size=microbatch,
            compute_logps_chunk_size=LOGIT_CHUNK_SIZE,
            pbar_description=None,
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=work["max_new_tokens"],
            max_prompt_length=prompt_width,
            kv_cache_size=width,
            temperature=1.0,
            eos_tokens=get_end_ids(tokenizer, work),
            seed=work["seed"],
        ),
    )
    model = load_model(work, mesh)
    engine = RecordingEngine(actor=model, tokenizer=tokenizer, cluster_config=config)
    learner = grpo_learner.GRPOLearner(
        engine, make_split_grpo_config(group_size, part_size), compute_substring_rewards
    )
    steps = [
        {
            "prompts": np.repeat(texts, parts_per_group),
            "answer": np.repeat(answers, parts_per_group),
        }
        for texts, answers in zip(work["prompts"], work["answers"], strict=True)
    ]
    with measure_time() as clock:
        learner.train(steps)
    return build_result(
        count_sampled_tokens(engine.completions, work),
        clock,
        microbatch=microbatch * part_size,
        optimizer_steps=engine.actor_trainer.train_steps,
        prompt_width=prompt_width,
        logit_chunk=LOGIT_CHUNK_SIZE,
        remat=False,
    )


if __name__ == "__main__":
    serve_job({"rl_step": time_rl_step, "sample": time_sampling})

"""zen_cot's side of each job in `works.py`, through the stages and functions that users run."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
from jax_clock import Clock, measure_time
from ml_collections import ConfigDict
from peer_protocol import Result, Work, serve_job

import zen_cot
from zen_cot import sharding
from zen_cot.evaluation import prm_quality, solver
from zen_cot.inference import rollouts, sampler
from zen_cot.models import networks
from zen_cot.models.networks import Model
from zen_cot.stages import budget
from zen_cot.stages.base import StageInputs
from zen_cot.stages.prm import PrmStage
from zen_cot.stages.scratchpad import ScratchpadStage
from zen_cot.stages.vcot import VcotStage
from zen_cot.tasks.math.task import MathTask
from zen_cot.text.chains import Problem
from zen_cot.training import loop, update


def rl_step(work: Work) -> Result:
    config, policy, problems = _load_inputs(work)
    config.max_new_tokens = work["max_new_tokens"]
    vcot = config.vcot
    vcot.update(steps=len(work["prompts"]), problems=len(work["prompts"][0]))
    vcot.update(group_size=work["group_size"])
    vcot.optimizer.update(learning_rate=work["learning_rate"], warmup_steps=0)
    policy.tokenizer.end_ids += tuple(policy.tokenizer.encode(x)[0] for x in work["stop"])
    # Untrained networks cost what trained ones do. But they would give every chain an advantage of
    # 0, and the update would skip them all, so the value network starts from another constant.
    prm = networks.add_new_head(networks.truncate_layers(policy), networks.ProcessRewardModel, 0)
    stage = VcotStage(config, StageInputs(MathTask(), policy, problems, prm=prm))
    stage.learners["value"].params["value"]["bias"] += 0.5
    clock, metrics = _time_training(stage, vcot.steps)
    assert not any(step["skipped"] for step in metrics)
    token_count = sum(step["completion_tokens"] for step in metrics)
    flops = budget.estimate_forward_flops(policy.config, 0) * 4 + budget.estimate_forward_flops(
        prm.config, 0
    )
    return _build_result(clock, token_count, flops * token_count)


def sample(work: Work) -> Result:
    _, policy, problems = _load_inputs(work)
    prompts = [policy.tokenizer.encode_prompt(problem.text) for problem in problems]
    sampling = sampler.Sampling(work["max_new_tokens"], 1.0, work["group_size"])
    with measure_time() as clock:
        completions = sampler.sample_completions(
            policy, prompts, sampling, np.random.default_rng(work["seed"])
        )
    token_count = sum(len(completion.tokens) for completion in completions)
    return _build_result(
        clock, token_count, budget.estimate_forward_flops(policy.config, 0) * token_count
    )


def sft(work: Work) -> Result:
    config, policy, problems = _load_inputs(work)
    config.scratchpad.update(steps=work["steps"], problems=len(problems) // work["steps"])
    config.scratchpad.update(width=work["width"], mask_rate=0.0, blank_rate=0.0)
    clock, _ = _time_training(
        ScratchpadStage(config, StageInputs(MathTask(), policy, corpus=problems)), work["steps"]
    )
    prompt_lengths = np.array([len(policy.tokenizer.encode_prompt(p.text)) for p in problems])
    lengths = prompt_lengths + [len(policy.tokenizer.encode_chain(p.solution)[0]) for p in problems]
    # Counts required FLOPs only: no padding, causal attention, and no logits for prompts.
    flops = sum(budget.estimate_training_flops(policy.config, n / 2) * n for n in lengths)
    flops -= 6 * policy.config.vocab_size * policy.config.width * prompt_lengths.sum()
    return _build_result(clock, int(lengths.sum()), float(flops))


def prm_train(work: Work) -> Result:
    config, policy, problems = _load_inputs(work)
    config.prm.update(steps=work["steps"], corpus_problems=len(problems) // work["steps"])
    config.prm.policy_problems = 0
    clock, _ = _time_training(
        PrmStage(config, StageInputs(MathTask(), policy, (), problems, policy)), work["steps"]
    )
    flops = sum(_count_prm_flops(policy, problem) for problem in problems)
    return _build_result(clock, len(work["examples"]), flops)


def _count_prm_flops(prm: Model, problem: Problem) -> float:
    """Counts the prompt, and each token that a problem's chains share, once."""
    prompt = prm.tokenizer.encode_prompt(problem.text)
    chains = [prm.tokenizer.encode_chain(chain)[0] for chain, _ in problem.iter_labelled_chains()]
    prefixes = {tuple(ids[:length]) for ids in chains for length in range(len(ids))}
    contexts = [*range(1, len(prompt)), *(len(prompt) + len(prefix) for prefix in prefixes)]
    flops = len(contexts) * budget.estimate_training_flops(prm.config, float(np.mean(contexts)))
    return flops - 6 * prm.config.vocab_size * prm.config.width * (len(prompt) - 1)


def prm_score(work: Work) -> Result:
    _, policy, problems = _load_inputs(work)
    prm = networks.add_new_head(policy, networks.ProcessRewardModel, 0)
    with measure_time() as clock:
        records = prm_quality.score_labelled_chains(prm, problems)
    return _build_result(clock, len(records))


def evaluate(work: Work) -> Result:
    _, policy, problems = _load_inputs(work)
    policy = rollouts.add_few_shot_examples(
        policy, list(map(Problem.from_fields, work["shot_fields"]))
    )
    with measure_time() as clock:
        decoding = solver.Decoding(work["max_new_tokens"], temperature=0.0)
        records = solver.solve_problems(policy, None, MathTask(), problems, decoding)
    return _build_result(clock, len(records)) | {
        "correct": sum(r["chains"][0]["correct"] for r in records)
    }


def importance(work: Work) -> Result:
    _, policy, problems = _load_inputs(work)
    rows = [
        {"problem": p.text, "steps": list(p.solution.steps), "answer": p.answer} for p in problems
    ]
    with measure_time() as clock:
        results = [zen_cot.importance([row], policy, "answer")[0] for row in rows]
    log_probs = [np.log([row["with_step"][0], *row["without_step"]]).tolist() for row in results]
    return _build_result(clock, len(rows)) | {"log_probs": log_probs}


def _load_inputs(work: Work) -> tuple[ConfigDict, Model, list[Problem]]:
    config = zen_cot.default_config()
    config.seed, config.compute.dtype = work["seed"], work["dtype"]
    policy = zen_cot.load_policy(work["model"], work["prompt_template"])
    problems = list(map(Problem.from_fields, work["problem_fields"]))
    return config, policy.with_compute(**config.compute), problems


def _time_training(stage: loop.Stage, steps: int) -> tuple[Clock, list[dict[str, Any]]]:
    states = {name: update.init_state(learner) for name, learner in stage.learners.items()}
    with measure_time() as clock:
        metrics = [parts[0] for _, parts in loop.take_steps(stage, states, range(steps))]
    return clock, metrics


def _build_result(clock: Clock, units: int, flops: float | None = None) -> Result:
    result = {"version": f"jax {jax.__version__}", "units": units, **dataclasses.asdict(clock)}
    if not flops:
        return result
    rate = _measure_matmul_flops()
    return result | {"matrix_rate": rate, "share_of_matrix_rate": flops / clock.seconds / rate}


def _measure_matmul_flops() -> float:
    """Returns the FLOP/s of the faster of two large matmuls. A power of two is slow on some CPUs.

    Measured per job, since machine speed varies.
    """
    matmul, rates = jax.jit(lambda x: x @ x), []
    for size in (2048, 2304):
        x, seconds = jax.numpy.ones((size, size)), []
        for _ in range(21):
            start = time.perf_counter()
            matmul(x).block_until_ready()
            seconds.append(time.perf_counter() - start)
        rates.append(2 * size**3 / float(np.median(seconds)))
    return max(rates)


if __name__ == "__main__":
    with jax.set_mesh(sharding.make_mesh()):
        jobs = (rl_step, sample, sft, prm_train, prm_score, evaluate, importance)
        serve_job({job.__name__: job for job in jobs})

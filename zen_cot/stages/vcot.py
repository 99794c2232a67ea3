"""Stage 3: sample chains, score their steps, reward them (Eq. 3), and follow the gradient (Eq. 4).

Shape suffixes: N chains, G problems, K chains for each, C columns of `rewards.compute_returns`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from zen_cot import losses, packing, rewards
from zen_cot.attribution import credit
from zen_cot.data import shuffle
from zen_cot.inference import lengths, scoring
from zen_cot.inference.rollouts import Rollout, grade_groups, start_rollouts
from zen_cot.inference.sampler import Sampling
from zen_cot.models import networks
from zen_cot.models.networks import Model, Params
from zen_cot.packing import Pack, Segment
from zen_cot.stages import health, monitoring, objectives, prm_refresh, settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.training.health import History
from zen_cot.training.loop import Batch
from zen_cot.training.update import Objective

Groups = Sequence[Sequence[Rollout]]
_PendingScores = Callable[[], list[np.ndarray] | None]


class VcotStage(Stage):
    name = "vcot"
    headline = "accuracy"
    learner_name = "policy"
    sampling: Sampling

    def __init__(self, config: ConfigDict, inputs: StageInputs) -> None:
        super().__init__(config, inputs)
        config = self.config
        vcot, policy, prm = config.vcot, inputs.policy, inputs.prm
        self._reward = inputs.reward or rewards.load_reward(vcot.reward)
        self._token_kl_weight = vcot.kl_weight if vcot.kl_term == "token" else 0.0
        # In the first update on a batch every ratio is 1, and the clipped loss is REINFORCE.
        self._uses_ratios = vcot.updates > 1 or self._token_kl_weight > 0
        self.sampling = settings.make_training_sampling(config)
        self.model = settings.prepare_trainable_model(policy, config, "vcot")
        objective = self._make_objective()
        self.learners = {"policy": settings.make_learner(self.model, objective, config, "vcot")}
        self.frozen_models = [prm] if prm else []
        self._reference = policy
        if vcot.kl_weight and not vcot.lora_rank:  # The update donates the weights that it trains.
            self._reference = policy.with_params(jax.tree.map(jnp.copy, policy.params))
            self.frozen_models.append(self._reference)
        if vcot.baseline == "value":
            # Only a small PRM is copied: any other could be as large as the policy, or larger.
            is_small = config.prm.backbone == "separate" and not config.prm.model
            small_prm = prm if prm and is_small and not prm.step_encoder else None
            trunk = small_prm or networks.truncate_layers(policy)
            self._value = networks.add_new_head(trunk, networks.ValueNetwork, config.seed)
            self.learners["value"] = settings.make_value_learner(self._value, config)
        self._prm_trainer = None
        if prm and vcot.label_fraction:
            self._prm_trainer = prm_refresh.make_trainer(config, inputs.task, prm)
            self.learners["prm"] = self._prm_trainer.learner

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        config, inputs, count = self.config, self.inputs, self.config.vcot.problems
        policy = self.model.with_params(params["policy"])
        problems = shuffle.sample_batch(inputs.problems, count, config.seed, "vcot", step)
        models = [policy, inputs.prm] if inputs.prm else [policy]
        problems = lengths.filter_problems_by_length(models, problems, config.max_new_tokens)
        metrics = {"too_long": count - len(problems)}
        if not problems:
            return Batch({}, metrics)
        rng = shuffle.make_rng(config.seed, "rollouts", step)
        groups = start_rollouts(policy, inputs.task, problems, self.sampling, rng, count)()
        pending_scores = self._start_scoring(groups, params)  # The host grades while the PRM runs.
        groups = grade_groups(inputs.task, groups)
        batch = self.build_batch(groups, params, pending_scores)
        if self._prm_trainer:  # This step's rewards come from the PRM before it sees these labels.
            chains = prm_refresh.select_chains(groups, config.vcot.label_fraction, step, rng)
            prm_batch = self._prm_trainer.build_batch(chains, policy)
            batch.packs.update(prm_batch.packs)
            metrics["labelled_chains"] = prm_batch.metrics.get("chains", 0)
        return batch._replace(metrics=batch.metrics | metrics)

    def build_batch(
        self,
        groups: Groups,
        params: Mapping[str, Params],
        pending_scores: _PendingScores | None = None,
    ) -> Batch:
        vcot, rollouts = self.config.vcot, [rollout for group in groups for rollout in group]

        # Eq. 1: the PRM scores each step.
        scores = (pending_scores or self._start_scoring(groups, params))()

        # Eq. 3: the reward combines the outcome and the step scores.
        returns_NC = self._compute_returns(rollouts, scores, params["policy"])
        metrics = {"rewarded": np.mean(returns_NC.any(-1))}
        reference_log_probs = self._compute_reference_log_probs(groups) if vcot.kl_weight else []
        if vcot.kl_weight:
            pairs = zip(rollouts, reference_log_probs, strict=True)
            kl_N = np.array([sum(x.completion.log_probs) - other.sum() for x, other in pairs])
            metrics["kl"] = kl_N.mean()
            if vcot.kl_term == "reward":  # This gives the gradient of the chain's KL, unbiased.
                returns_NC = returns_NC - vcot.kl_weight * kl_N[:, None]

        # Eq. 4: the advantage is the reward minus a baseline b(x).
        returns_CGK = returns_NC.T.reshape(-1, len(groups), len(groups[0])).astype(np.float32)
        packs, values_G1 = {}, np.zeros((len(groups), 1), np.float32)
        if vcot.baseline == "value":
            packs["value"] = self._pack_value_targets(groups, returns_CGK[0].mean(-1))
            value_network = self._value.with_params(params["value"])
            values_G1 = scoring.compute_values(value_network, packs["value"])[:, None]
        advantages_CGK = losses.compute_advantages(returns_CGK, vcot.baseline, values_G1)
        advantages_NC = advantages_CGK.reshape(len(returns_CGK), -1).T
        uses_group = vcot.baseline in ("leave_one_out", "group_normalized")
        metrics |= {
            "reward": returns_CGK[0].mean(),
            "baseline": (returns_CGK[0] if uses_group else values_G1).mean(),
            "skipped": np.mean(~advantages_NC.any(-1)),
        }

        # Eq. 4: the loss weights each sampled token's log-probability by its advantage.
        fields = self._make_loss_fields(rollouts, advantages_NC, reference_log_probs)
        if not self._uses_ratios:
            fields = _merge_repeated_completions(groups, fields)
        packs = {"policy": self._pack_completions(groups, fields)} | packs
        monitor = functools.partial(
            monitoring.compute_rollout_metrics, self.inputs.task, rollouts, scores
        )
        return Batch(packs, metrics, monitor)

    def check_history(self, history: History) -> None:
        health.check_vcot_signal(history, self.config)
        health.check_vcot_collapse(history, self.config.vcot.problems)

    def get_auxiliary_models(self, params: Mapping[str, Params]) -> dict[str, Model]:
        if not self._prm_trainer:
            return {}
        return {"refreshed_prm": self._prm_trainer.model.with_params(params["prm"])}

    def _start_scoring(self, groups: Groups, params: Mapping[str, Params]) -> _PendingScores:
        if not (prm := self.get_auxiliary_models(params).get("refreshed_prm", self.inputs.prm)):
            return lambda: None
        problems = [group[0].problem.text for group in groups]
        chains = [[rollout.chain for rollout in group] for group in groups]
        layout = settings.get_layout(self.config, "prm")
        return scoring.start_step_scores(prm, problems, chains, layout)

    def _compute_returns(
        self, rollouts: Sequence[Rollout], scores: list[np.ndarray] | None, params: Params
    ) -> np.ndarray:
        vcot = self.config.vcot
        if scores and vcot.credit == "importance" and vcot.gamma:
            scores = self._weight_by_importance(rollouts, scores, self.model.with_params(params))
        # `tolist` turns an untrained answer score, which is masked, into None.
        score_lists = [q.tolist() for q in scores] if scores else [None] * len(rollouts)
        inputs = [
            rewards.RewardInput(
                rollout.problem,
                rollout.text,
                rollout.chain,
                correct=rollout.correct or not vcot.outcome_reward,
                well_formed=rollout.well_formed,
                scores=tuple(q[:-1]) if q else None,
                answer_score=q[-1] if q else None,
                gamma=vcot.gamma,
            )
            for rollout, q in zip(rollouts, score_lists, strict=True)
        ]
        return rewards.compute_returns(vcot.reward, self._reward, inputs, vcot.advantage == "step")

    def _weight_by_importance(
        self, rollouts: Sequence[Rollout], scores: list[np.ndarray], policy: Model
    ) -> list[np.ndarray]:
        effects = credit.estimate_chain_effects(
            policy,
            self.inputs.task,
            [(rollout.problem, rollout.chain) for rollout in rollouts],
            [rollout.correct for rollout in rollouts],
            settings.make_estimator(self.config),
            settings.get_importance_layout(self.config),
        )
        return [
            np.ma.concatenate([losses.weight_by_importance(q[:-1], effect.shares), q[-1:]])
            for q, effect in zip(scores, effects, strict=True)
        ]

    def _compute_reference_log_probs(self, groups: Groups) -> list[np.ndarray]:
        packs = self._pack_completions(groups, [{} for group in groups for _ in group])
        return scoring.compute_token_log_probs(self._reference, packs, self.config.vcot.temperature)

    def _make_objective(self) -> Objective:
        vcot, network = self.config.vcot, self.model.network
        if not self._uses_ratios:
            return objectives.NextTokenObjective(network, vcot.temperature)
        return objectives.ClippedObjective(
            network, vcot.temperature, vcot.clip_range, self._token_kl_weight
        )

    def _make_loss_fields(
        self,
        rollouts: Sequence[Rollout],
        advantages_NC: np.ndarray,
        reference_log_probs: Sequence[np.ndarray],
    ) -> list[dict[str, Any] | None]:
        """Returns what the objective reads for each chain, or None if it has no gradient."""
        vcot, all_fields = self.config.vcot, list[dict[str, Any] | None]()
        token_counts_N = np.array([len(rollout.completion.tokens) for rollout in rollouts])
        token_weights_N = losses.LOSS_NORMALIZATIONS[vcot.loss_normalization](token_counts_N)
        for index, rollout in enumerate(rollouts):
            columns = rollout.compute_step_indices() if vcot.advantage == "step" else 0
            advantages, token_weight = advantages_NC[index, columns], token_weights_N[index]
            fields = {"weight": losses.reinforce_weights(advantages, token_weight)}
            if self._uses_ratios:
                fields = {
                    "advantage": advantages,
                    "token_weight": token_weight,
                    "sampled_log_prob": rollout.completion.log_probs,
                }
            if self._token_kl_weight:
                fields["reference_log_prob"] = reference_log_probs[index]
            all_fields.append(fields if advantages.any() or self._token_kl_weight else None)
        return all_fields

    def _pack_completions(
        self, groups: Groups, all_fields: Sequence[dict[str, Any] | None]
    ) -> list[Pack]:
        """Packs the sampled ids, since their text might encode to others."""
        rollouts = [(index, rollout) for index, group in enumerate(groups) for rollout in group]
        segments = [
            Segment(rollout.completion.tokens, fields, prompt_index)
            for (prompt_index, rollout), fields in zip(rollouts, all_fields, strict=True)
            if fields is not None
        ]
        if not segments:
            return []
        problems = [group[0].problem.text for group in groups]
        return scoring.pack_completions(
            self.model, problems, segments, self.learners["policy"].layout
        )

    def _pack_value_targets(self, groups: Groups, mean_rewards_G: np.ndarray) -> list[Pack]:
        segments = []
        for group, mean_reward in zip(groups, mean_rewards_G, strict=True):
            prompt = self._value.tokenizer.encode_prompt(group[0].problem.text)
            is_last = np.arange(len(prompt)) == len(prompt) - 1
            fields = {"return": mean_reward, "weight": is_last / len(groups)}
            segments.append(Segment(prompt, fields))
        return packing.pack_sequences(segments, self.learners["value"].layout)


def _merge_repeated_completions(
    groups: Groups, all_fields: Sequence[dict[str, Any] | None]
) -> list[dict[str, Any] | None]:
    """Sums the weights of a group's identical completions, in which the loss is linear."""
    keys = [(i, tuple(x.completion.tokens)) for i, group in enumerate(groups) for x in group]
    weights: dict[object, Any] = {}
    for key, fields in zip(keys, all_fields, strict=True):
        if fields:
            weights[key] = weights.get(key, 0) + fields["weight"]
    return [{"weight": weights.pop(key)} if key in weights else None for key in keys]

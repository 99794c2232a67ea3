"""The benchmark's jobs, each as the JSON object that every side receives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import zen_cot
from zen_cot.attribution import masking
from zen_cot.data import datasets, shuffle
from zen_cot.inference import rollouts
from zen_cot.models import pretrained
from zen_cot.text import scratchpad
from zen_cot.text.chains import Problem

Work = dict[str, Any]

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_COUNT, GROUP_SIZE, MAX_NEW_TOKENS, SHOT_COUNT = 4, 8, 256, 5
SHORT_PROMPT_TOKENS, SHORT_NEW_TOKENS = 130, 60


@dataclasses.dataclass(frozen=True)
class WorkBuilder:
    data: str  # Has a directory for each data set. If it is empty, they are downloaded.
    steps: int
    seed: int = 0

    def load_problems(self, name: str, count: int, split: str = "test") -> list[Problem]:
        return zen_cot.load_problems(self._get_source(name), count, split)

    def build_rl_work(self, name: str, shots: bool = False, model: str = INSTRUCT) -> Work:
        problems = self.load_problems(name, self.steps * PROMPT_COUNT)
        return self._build_rl_work(problems, MAX_NEW_TOKENS, shots, model)

    def build_short_rl_work(self) -> Work:
        """Has at least two steps, so that the peak memory includes the optimizer's moments."""
        tokenizer = pretrained.load_metadata(INSTRUCT).tokenizer
        problems = sorted(
            self.load_problems("gsm8k", 2000),
            key=lambda problem: abs(
                len(tokenizer.encode_prompt(problem.text)) - SHORT_PROMPT_TOKENS
            ),
        )
        return self._build_rl_work(problems[: max(2, self.steps) * PROMPT_COUNT], SHORT_NEW_TOKENS)

    def build_sampling_work(self, rows: int, max_new_tokens: int = MAX_NEW_TOKENS) -> Work:
        group_size = min(rows, GROUP_SIZE)
        problems = self.load_problems("gsm8k", rows // group_size)
        template = pretrained.chat_template(INSTRUCT)
        return self._build_work("sample", INSTRUCT, problems, template) | {
            "prompts": _format_prompts(template, problems),
            "group_size": group_size,
            "max_new_tokens": max_new_tokens,
        }

    def build_sft_work(self, steps: int = 3) -> Work:
        problems = self.load_problems("gsm8k", 16 * steps)
        documents = [
            {"prompt": f"{p.text}\n", "completion": scratchpad.render_chain(p.solution)}
            for p in problems
        ]
        settings = {"steps": steps, "width": 512, "learning_rate": 2e-4}
        return self._build_work("sft", BASE, problems) | settings | {"documents": documents}

    def build_prm_work(self, job: str, count: int, name: str = "prm800k") -> Work:
        solved = datasets.load_dataset(self._get_source(name)).get_training_problems("steps")
        problems = shuffle.sample_batch(solved, count, self.seed, "prm", 0)
        examples = [
            {
                "prompt": problem.text,
                "completions": list(chain.steps),
                "labels": [label != -1 for label in labels[:-1] or [1] * len(chain.steps)],
            }
            for problem in problems
            for chain, labels in problem.iter_labelled_chains()
        ]
        return self._build_work(job, BASE, problems) | {"examples": examples, "steps": 2}

    def build_evaluation_work(self) -> Work:
        problems, shots = self.load_problems("gsm8k", 32), self._sample_shots()
        solutions = ("\n".join([*p.solution.steps, f"#### {p.answer}"]) for p in shots)
        return self._build_work("evaluate", INSTRUCT, problems) | {
            "shots": [
                {"question": p.text, "answer": x} for p, x in zip(shots, solutions, strict=True)
            ],
            "shot_fields": list(map(dataclasses.astuple, shots)),
            "problems": [{"question": p.text, "answer": f"#### {p.answer}"} for p in problems],
            "max_new_tokens": MAX_NEW_TOKENS,
        }

    def build_importance_work(self, count: int = 6) -> Work:
        candidates = self.load_problems("gsm8k", 2000)
        problems = [p for p in candidates if len(p.solution.steps) == 8][:count]
        policy = zen_cot.load_policy(BASE)

        def encode_variant(problem: Problem, steps: Sequence[str]) -> Work:
            chain = masking.encode_variant(policy, steps, problem.answer)
            ids = masking.encode_prompt(policy, problem) + chain.ids
            return {"ids": ids, "answer_tokens": int((chain.is_generated & (chain.part > 8)).sum())}

        chains = []
        for problem in problems:
            steps = problem.solution.steps
            masked = [masking.mask_step(steps, index) for index in range(len(steps))]
            chains.append([encode_variant(problem, each) for each in (steps, *masked)])
        return self._build_work("importance", BASE, problems) | {"chains": chains}

    def _build_rl_work(
        self,
        problems: Sequence[Problem],
        max_new_tokens: int,
        shots: bool = False,
        model: str = INSTRUCT,
    ) -> Work:
        # In the order in which our stage samples them.
        steps = [
            shuffle.sample_batch(problems, PROMPT_COUNT, self.seed, "vcot", step_index)
            for step_index in range(len(problems) // PROMPT_COUNT)
        ]
        template = pretrained.chat_template(INSTRUCT)
        if shots:
            template = rollouts.format_few_shot_text(self._sample_shots()) + "{problem}\nAnswer:"
        return self._build_work("rl_step", model, problems, template) | {
            "prompts": [_format_prompts(template, step) for step in steps],
            "answers": [[problem.answer for problem in step] for step in steps],
            "stop": ["Question"] if shots else [],
            "group_size": GROUP_SIZE,
            "max_new_tokens": max_new_tokens,
            "learning_rate": 1e-6,
        }

    def _get_source(self, name: str) -> str:
        return f"{name}:{Path(self.data, name)}" if self.data else name

    def _sample_shots(self) -> list[Problem]:
        solved = datasets.load_dataset(self._get_source("gsm8k")).get_training_problems("solution")
        return shuffle.sample_batch(solved, SHOT_COUNT, self.seed, "shots", 0)

    def _build_work(
        self, job: str, model: str, problems: Sequence[Problem], template: str = ""
    ) -> Work:
        fields = list(map(dataclasses.astuple, problems))
        settings = {"job": job, "model": model, "dtype": "float32", "seed": self.seed}
        return settings | {"problem_fields": fields, "prompt_template": template}


def _format_prompts(template: str, problems: Sequence[Problem]) -> list[str]:
    return [template.replace("{problem}", problem.text) for problem in problems]


class Job(NamedTuple):
    build_work: Callable[[WorkBuilder], Work]
    unit: str
    peers: dict[str, str]  # The name to report, and the side that runs it.


def _make_job(method: Callable[..., Work], unit: str, peers: dict[str, str], **options: Any) -> Job:
    return Job(functools.partial(method, **options), unit, peers)


_RL_PEERS, _TRANSFORMERS_PEER = {"trl": "trl", "tunix": "tunix"}, {"transformers": "trl"}
_SAMPLING_PEERS, _TOKEN_UNIT = _TRANSFORMERS_PEER | {"tunix": "tunix"}, "completion tokens"
JOBS = {
    "vcot_step": _make_job(WorkBuilder.build_rl_work, _TOKEN_UNIT, _RL_PEERS, name="gsm8k"),
    "vcot_step_5_shot": _make_job(
        WorkBuilder.build_rl_work, _TOKEN_UNIT, _RL_PEERS, name="gsm8k", shots=True
    ),
    "vcot_step_math": _make_job(WorkBuilder.build_rl_work, _TOKEN_UNIT, _RL_PEERS, name="math"),
    "vcot_step_short": _make_job(WorkBuilder.build_short_rl_work, _TOKEN_UNIT, _RL_PEERS),
    "sample_1": _make_job(WorkBuilder.build_sampling_work, _TOKEN_UNIT, _SAMPLING_PEERS, rows=1),
    "sample_32": _make_job(WorkBuilder.build_sampling_work, _TOKEN_UNIT, _SAMPLING_PEERS, rows=32),
    "sample_256": _make_job(
        WorkBuilder.build_sampling_work, _TOKEN_UNIT, _SAMPLING_PEERS, rows=256, max_new_tokens=64
    ),
    "scratchpad": _make_job(WorkBuilder.build_sft_work, "tokens", {"trl": "trl"}),
    "prm_train": _make_job(
        WorkBuilder.build_prm_work, "examples", _TRANSFORMERS_PEER, job="prm_train", count=8
    ),
    "prm_train_short": _make_job(
        WorkBuilder.build_prm_work,
        "examples",
        _TRANSFORMERS_PEER,
        job="prm_train",
        count=32,
        name="gsm8k",
    ),
    "prm_score": _make_job(
        WorkBuilder.build_prm_work, "examples", _TRANSFORMERS_PEER, job="prm_score", count=12
    ),
    "evaluate": _make_job(WorkBuilder.build_evaluation_work, "problems", {"lm_eval": "trl"}),
    "importance": _make_job(WorkBuilder.build_importance_work, "chains", _TRANSFORMERS_PEER),
}

"""The whole method on ProntoQA with SmolLM2-135M, on generated problems.

zen-cot run --config=prontoqa --workdir=runs/prontoqa

The verifier labels the PRM's training chains and scores the evaluation. No reward reads it.
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M"
    config.task = "prontoqa"
    config.max_new_tokens = 160
    config.scratchpad.update(
        steps=256,
        problems=16,
        mask_rate=0.0,
        blank_rate=0.0,
        optimizer=optimizer("adamw", 3e-4, 10),
    )
    config.prm.update(
        backbone="fine_tuned",
        head="pooled",
        steps=768,
        corpus_problems=0,
        policy_problems=4,
        head_learning_rate=2e-3,
        optimizer=optimizer("adamw", 1e-4, 20),
    )
    config.vcot.update(
        steps=100,
        problems=8,
        group_size=8,
        gamma=1.0,
        baseline="none",
        label_fraction=0.25,
        optimizer=optimizer("adamw", 8e-5, 5),
    )
    config.validation.interval = 0
    config.evaluation.update(problems=1000, temperature=0.0, max_new_tokens=160)
    return config

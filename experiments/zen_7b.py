"""The paper's recipe at 7B, on a v5p-32. It has been lowered for a TPU, but never run or tuned.

zen-cot run --config=zen_7b --workdir=gs://BUCKET/zen_7b --distributed

The paper gives gamma and the PRM's size. The supervised stages take about two epochs: the paper's
5,000 scratchpad steps are for a far larger corpus than MATH. The rest are common choices.
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen2.5-7B"
    config.data.source = "math"
    config.update(prompt_width=512, max_new_tokens=1024)
    config.mesh.update(data=1, fsdp=-1)
    config.compute.update(dtype="bfloat16", attention="splash", remat="layers", logit_tokens=1024)
    config.scratchpad.update(
        steps=110, problems=128, rows=1, width=2048, optimizer=optimizer("adamw", 1e-5, 10)
    )
    config.prm.update(
        data="prm800k",
        steps=900,
        corpus_problems=128,
        policy_problems=0,
        rows=1,
        width=2048,
        optimizer=optimizer("adamw", 2e-5, 50),
    )
    config.vcot.update(
        steps=500,
        problems=128,
        group_size=8,
        gamma=0.3,
        rows=1,
        width=2048,
        optimizer=optimizer("adamw", 1e-6, 10),
        value_optimizer=optimizer("adamw", 1e-5, 0),
    )
    config.validation.update(interval=50, problems=1024)
    config.evaluation.update(problems=5000, batch_size=1024, max_new_tokens=1024)
    return config

"""GRPO in free form, from SmolLM2-135M-Instruct, on a task that defines only a generator.

zen-cot run --config=examples/arithmetic.py --workdir=runs/arithmetic
"""

import random

from ml_collections import ConfigDict

import zen_cot


class Arithmetic(zen_cot.Task):
    def generate_problem(self, rng: random.Random) -> zen_cot.Problem:
        a, b = rng.randint(10, 99), rng.randint(1, 20)
        symbol, result = rng.choice([("+", a + b), ("-", a - b)])
        return zen_cot.Problem(f"What is {a} {symbol} {b}?", str(result))


def get_config() -> ConfigDict:
    config = zen_cot.load_config("grpo")
    config.task = f"{__file__}:Arithmetic"
    config.update(prompt_width=96, max_new_tokens=24)
    config.vcot.update(steps=20, problems=8, group_size=8, rows=1, width=192)
    config.validation.update(interval=10, problems=256)
    config.evaluation.update(problems=256, max_new_tokens=24)
    return config

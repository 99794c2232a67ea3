"""Compiles an experiment's programs for as many simulated CPU devices as a slice has chips.

Prints XLA's memory for each beside `plan`'s estimate, and the largest array on a device. Nothing
is run or allocated. A CPU has no splash kernel and upcasts bfloat16, so both are disabled.

python benchmarks/plan_against_xla.py --config=zen_72b --tpu=v5p-256
"""

import math
import re
from typing import Any

import jax
from absl import flags

import zen_cot
from zen_cot import sharding
from zen_cot.cloud import slices
from zen_cot.launch import options, script
from zen_cot.planning import planner

CONFIG = options.define_config()
TPU = flags.DEFINE_string("tpu", None, "The slice.", required=True)
PROGRAM_NAMES = flags.DEFINE_list("programs", [], "By default, all.")


def main(overrides: dict[str, Any]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", slices.parse_slice(TPU.value).chip_count)
    cpu_overrides = {"compute.dtype": "float32", "compute.attention": "plain"}
    config = zen_cot.load_config(CONFIG.value, cpu_overrides | overrides)
    with jax.set_mesh(sharding.make_mesh(**config.mesh)):
        programs = planner.build_programs(config, planner.build_stages(config))
        for name in PROGRAM_NAMES.value or programs:
            trace, estimate = programs[name]
            compiled = trace().lower().compile()
            analysis = compiled.memory_analysis()
            xla_bytes = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
            xla_bytes += analysis.output_size_in_bytes - analysis.alias_size_in_bytes
            shapes = set(re.findall(r"= f32\[([\d,]+)\]", compiled.as_text()))
            top_shapes = sorted(shapes, key=lambda text: -math.prod(map(int, text.split(","))))[:3]
            print(
                f"{name:11}XLA {xla_bytes / 2**30:6.2f} GiB, "
                f"estimate {estimate.total() / 2**30:6.2f} GiB "
                f"({estimate.total() / xla_bytes - 1:+.0%}); "
                f"largest arrays: {'; '.join(top_shapes)}",
                flush=True,
            )


if __name__ == "__main__":
    script.run_script(main)

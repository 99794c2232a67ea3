"""Tells whether an experiment fits a TPU slice. It needs no accelerator, and loads no weights.

zen-cot plan --config=zen_72b --tpu=v5p-256
"""

import json
import os
from typing import Any

from absl import flags

import zen_cot
from zen_cot.cloud import slices
from zen_cot.launch import options, script

CONFIG = options.define_config()
options.define_config_task()
TPU = flags.DEFINE_string("tpu", None, "A slice, such as v5e-8 or v5p-256.", required=True)
WORKDIR = flags.DEFINE_string("workdir", "", "The run's work directory. By default, a bucket.")
DISK_GIB = flags.DEFINE_integer("disk_gib", slices.BOOT_DISK_GIB, "A host's disk.", lower_bound=1)
JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a table.")

_COLUMNS = {"weights": "weights", "optimizer": "optimizer", "activations": "activations"}
_COLUMNS |= {"KV cache": "kv_cache", "total": "gib_per_chip"}


def format_plan(plan: dict[str, Any]) -> str:
    mesh = " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    headings = "".join(name.rjust(13) for name in _COLUMNS)
    lines = [
        f"{plan['model']}: {plan['parameters'] / 1e9:.2f}B parameters, "
        f"PRM {plan['prm_parameters'] / 1e9:.2f}B",
        f"{plan['tpu']}: {plan['topology']} chips on {plan['hosts']} host(s), as {mesh}",
        f"Lowered for TPU: {', '.join(plan['programs'])}\n",
        f"{'GiB a chip':12}{headings}  epochs  FLOPs a step, at most",
    ]
    for stage, estimate in plan["stages"].items():
        sizes = "".join(f"{estimate[key]:13.2f}" for key in _COLUMNS.values())
        epochs = f"{estimate['epochs']:.1f}" if estimate["epochs"] else ""
        flops = f"{estimate['flops_a_step']:.2e}" if estimate["flops_a_step"] else ""
        lines.append(f"{stage:12}{sizes}{epochs:>8}  {flops}".rstrip())
    lines += [
        f"\nA chip's memory: {plan['gib_per_chip']:.1f} of {plan['gib_available']:.1f} GiB",
        f"A host's memory: {plan['host_gib']:.1f} of {plan['host_gib_available']:.1f} GiB",
        f"A host's disk:   {plan['disk_gib']:.1f} of {plan['disk_gib_available']} GiB",
        f"Work directory:  {plan['workdir_gib']:.1f} GiB\n",
        *(f"Warning: {warning}." for warning in plan["warnings"]),
        "It fits." if plan["fits"] else "It will not fit. Try:",
        *(f"  {suggestion}" for suggestion in plan["advice"]),
    ]
    return "\n".join(lines)


def main(overrides: dict[str, str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # On a TPU VM, the chips may be in use.
    config = options.load_config(CONFIG.value, overrides)
    plan = zen_cot.plan(config, TPU.value, WORKDIR.value, DISK_GIB.value)
    print(json.dumps(plan, indent=2) if JSON.value else format_plan(plan))


if __name__ == "__main__":
    script.run_script(main)

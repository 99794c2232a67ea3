"""Utilisation on one accelerator, with random bfloat16 weights in Qwen3-1.7B's shape.

python benchmarks/speed/accelerator.py --data=DIRECTORY
"""

import dataclasses
import os
import tempfile
from pathlib import Path

import compare
import jax
import utilisation
from absl import flags
from works import INSTRUCT, WorkBuilder

import zen_cot
from zen_cot.launch import script
from zen_cot.models import networks, saving
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.packing import Layout

PEAK_FLOPS = flags.DEFINE_float(
    "peak_flops", 989e12, "The chip's, in bfloat16. An H100 SXM's by default."
)
BANDWIDTH = flags.DEFINE_float("bandwidth", 3.35e12, "Its memory's, in bytes a second.")
ROWS = flags.DEFINE_integer("rows", 8, "Rows in a microbatch.")
WIDTH = flags.DEFINE_integer("width", 1024, "Tokens in a row.")
TINY = flags.DEFINE_bool("tiny", False, "A toy model, to try this script on a CPU.")


def main(_: dict[str, str]) -> None:
    config = MODEL_PRESETS["Qwen/Qwen3-1.7B-Base"]
    if TINY.value:
        config = dataclasses.replace(config, layers=1, width=32, head_dim=8, mlp_width=32)
    tokenizer = zen_cot.load_policy(INSTRUCT).tokenizer
    with tempfile.TemporaryDirectory() as directory:
        with jax.default_device(jax.devices("cpu")[0]):
            model = networks.init_random_model(networks.Policy(config), tokenizer, seed=0)
            saving.save_model(model, Path(directory), "bfloat16")
        work = WorkBuilder(compare.DATA.value, compare.STEPS.value).build_rl_work(
            "gsm8k", model=directory
        )
        work |= {"dtype": "bfloat16", "max_new_tokens": WIDTH.value // 4}
        peers = {"trl": "trl"} if compare.PEERS.value else {}
        compare.compare("accelerator_vcot_step", "completion tokens", work, peers)
    model = model.with_compute(dtype="bfloat16", attention="auto", logit_tokens=0)
    model = model.with_params(jax.device_put(model.params, jax.devices()[0]))
    byte_rate = utilisation.measure_decoding(model, WIDTH.value // 4).bytes_per_second
    row_count = utilisation.DECODE_BATCH_SIZE
    print(f"decoding {row_count} rows: {byte_rate / BANDWIDTH.value:.1%} of the bandwidth limit")
    flops = utilisation.measure_training(model, Layout(ROWS.value, WIDTH.value))
    print(f"training: {flops / PEAK_FLOPS.value:.1%} model-FLOP utilisation")


if __name__ == "__main__":
    # The timed processes need the device's memory while this one is alive.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    script.run_script(main)

"""Writes a trained policy as a Hugging Face directory, with its PRM in prm/, and prints its path.

zen-cot export --model=runs/quickstart --output=exported
"""

from absl import flags

import zen_cot
from zen_cot.launch import options, script

MODEL = options.define_model()
OUTPUT = flags.DEFINE_string("output", None, "A new directory, or a gs:// path.", required=True)
PRM = flags.DEFINE_string("prm", None, "The PRM, if not the work directory's own.")
DTYPE = flags.DEFINE_string("dtype", "float32", "float32, or bfloat16 (rounded stochastically).")
read_mesh = options.define_mesh()
options.define_hosts()


def main(_: dict[str, str]) -> None:
    print(zen_cot.export(MODEL.value, OUTPUT.value, PRM.value, dtype=DTYPE.value, mesh=read_mesh()))


if __name__ == "__main__":
    script.run_script(main)

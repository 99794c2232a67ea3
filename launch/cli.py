"""`zen-cot VERB`, which runs that verb's script."""

import os
import runpy
import sys

VERBS = {
    "run": "train the stages of an experiment, then evaluate it",
    "train": "train the one stage that config.stage names",
    "sweep": "run an experiment at many settings and seeds",
    "evaluate": "evaluate a policy or a PRM on a data set",
    "report": "write the tables, plots and page of a work directory",
    "prepare": "turn published or your own data into a data set",
    "extract": "split derivations into scratchpad steps",
    "grade": "compare model outputs with gold answers",
    "verify": "check steps with a task's verifier",
    "label": "label steps for the PRM stage",
    "score": "score steps with a PRM",
    "solve": "sample, score and verify chains for your own problems",
    "importance": "measure how much the answer depends on each step",
    "export": "write a trained policy and PRM as Hugging Face directories",
    "plan": "tell whether an experiment fits a TPU slice, without one",
    "tpu": "create, set up, run on and delete TPU VMs",
    "pretrain": "train an embedded base model from scratch",
}
# XLA on a CPU maps its scratch memory at each call, which is slow with small pages. glibc reads
# this variable only at process start.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def main() -> None:
    if sys.platform == "linux" and not HUGE_PAGES.keys() & os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)
    verb = sys.argv.pop(1) if sys.argv[1:] else ""
    if verb in VERBS:
        runpy.run_module(f"zen_cot.launch.{verb}", run_name="__main__", alter_sys=True)
        return
    verb_lines = [f"  {name:12}{description}" for name, description in VERBS.items()]
    usage = "\n".join(["usage: zen-cot VERB [--help]\n", *verb_lines])
    if verb not in ("-h", "--help"):
        sys.exit(f"error: unknown verb {verb!r}\n{usage}" if verb else usage)
    sys.stdout.write(usage + "\n")

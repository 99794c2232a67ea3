"""Creates a TPU slice, sets it up, runs a verb on all its workers, and deletes it, through gcloud.

at="--api=compute --name=zen --zone=us-east5-a"
zen-cot tpu create $at --tpu=v5p-32 --spot
zen-cot tpu setup $at
zen-cot tpu run $at -- run --config=zen_7b --workdir=gs://BUCKET/zen
zen-cot tpu logs|stop|delete $at
"""

import shlex
from typing import Any

from absl import flags

import zen_cot
from zen_cot.launch import script

NAME = flags.DEFINE_string("name", None, "The slice's name.", required=True)
ZONE = flags.DEFINE_string("zone", None, "Its zone.", required=True)
OPTIONS: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_string("api", None, "compute (Compute Engine), or by default tpu (Cloud TPU)."),
    flags.DEFINE_string("project", None, "Its project, if not gcloud's default."),
    flags.DEFINE_bool("dry_run", False, "Print the gcloud commands, and run none."),
    flags.DEFINE_string("tpu", None, "create: v4-N, v5e-N, v5p-N or v6e-N."),
    flags.DEFINE_string("runtime", None, "create, with api=tpu: another software version."),
    flags.DEFINE_bool("queued", False, "create, delete, with api=tpu: wait in a queue."),
    flags.DEFINE_bool("spot", False, "create: Spot VMs, which may be preempted."),
    flags.DEFINE_string("flex_start", None, "create, with api=compute: a duration, such as 7d."),
    flags.DEFINE_string("reservation", None, "create, with api=compute: a reservation to use."),
    flags.DEFINE_integer("disk_gib", None, "create, with api=compute: each boot disk's size."),
    flags.DEFINE_string("source", None, "setup: a checkout or a wheel, if not this directory."),
    flags.DEFINE_list("env", None, "run: the names of environment variables to pass on."),
    flags.DEFINE_string("worker", None, "logs: an index or `all`, if not JAX's process 0."),
]


def main(_: dict[str, str], arguments: list[str]) -> None:
    action, *verb_arguments = arguments or [""]
    options = {flag.name: flag.value for flag in OPTIONS if flag.value}
    if verb_arguments:
        options["arguments"] = verb_arguments
    commands = zen_cot.tpu(action, NAME.value, ZONE.value, **options)
    if "dry_run" in options:
        print(*map(shlex.join, commands), sep="\n")


if __name__ == "__main__":
    script.run_script(main, positional=True)

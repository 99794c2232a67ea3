"""A slice of the Cloud TPU API, which Google maintains but no longer develops."""

from zen_cot.cloud import slices
from zen_cot.cloud.gcloud import ARCHIVE, Gcloud, validate_argument

_NODES, _QUEUE = ("tpus", "tpu-vm"), ("tpus", "queued-resources")


class TpuApi(Gcloud):
    def create_slice(
        self, tpu: str, runtime: str = "", queued: bool = False, spot: bool = False
    ) -> None:
        hardware = slices.parse_slice(tpu)
        runtime = validate_argument("runtime", runtime or hardware.generation.runtime)
        flags = [f"--accelerator-type={hardware.name}", *(["--spot"] if spot else [])]
        if queued:
            flags += [f"--node-id={self.name}", f"--runtime-version={runtime}"]
        else:
            flags += [f"--version={runtime}"]
        self.run_command(*_QUEUE if queued else _NODES, "create", self.name, *flags, self.zone_flag)

    def delete_slice(self, queued: bool = False) -> None:
        # A request left in the queue could later become a slice that is billed.
        if queued or self.name in self.list_names(*_QUEUE, "list", self.zone_flag):
            self.run_command(*_QUEUE, "delete", self.name, "--force", "--quiet", self.zone_flag)
        else:
            self.run_command(*_NODES, "delete", self.name, "--quiet", self.zone_flag)

    def run_script(self, script: str, worker: str = "all") -> None:
        flags = [f"--worker={worker}", f"--command={script}", self.zone_flag]
        self.run_command(*_NODES, "ssh", self.name, *flags)

    def copy_archive(self, directory: str) -> None:
        flags = ["--worker=all", self.zone_flag]
        self.run_command(*_NODES, "scp", ARCHIVE, f"{self.name}:", *flags, cwd=directory)

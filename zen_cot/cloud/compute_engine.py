"""A slice in Compute Engine: a managed instance group, its template and its workload policy."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from zen_cot.cloud import scripts, slices
from zen_cot.cloud.gcloud import ARCHIVE, Gcloud, validate_argument
from zen_cot.errors import InputError

_GROUPS = ("instance-groups", "managed")
# Each generation's machine type, by the chips of a VM, and the boot disk that it supports.
_MACHINES = {
    "v5p": ("ct5p-hightpu-{}t", "pd-balanced"),
    "v6e": ("ct6e-standard-{}t", "hyperdisk-balanced"),
}
_TEMPLATE_FLAGS = (
    "--image-project=ubuntu-os-accelerator-images",
    "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "--maintenance-policy=TERMINATE",
    "--scopes=cloud-platform",  # By default, a VM can read buckets but not write them.
    f"--metadata=shutdown-script={scripts.SHUTDOWN_SCRIPT}",
)
_MAX_CONNECTIONS = 64


class ComputeEngine(Gcloud):
    def create_slice(
        self,
        tpu: str,
        spot: bool = False,
        flex_start: str = "",
        reservation: str = "",
        disk_gib: int = slices.BOOT_DISK_GIB,
    ) -> None:
        hardware = slices.parse_slice(tpu)
        template_flags = [
            *_list_machine_flags(hardware, disk_gib),
            *_list_provisioning_flags(spot, flex_start, reservation),
        ]
        self.run_command("instance-templates", "create", self._resource_name, *template_flags)
        group_flags = [
            f"--size={hardware.host_count}",
            f"--template={self._resource_name}",
            "--default-action-on-vm-failure=do-nothing",  # A new VM would have no job to run.
        ]
        if hardware.host_count > 1:
            policy_url = self._create_workload_policy(hardware)
            group_flags += ["--target-size-policy-mode=bulk", f"--workload-policy={policy_url}"]
        self.run_command(*_GROUPS, "create", self.name, *group_flags, self.zone_flag)
        self.run_command(*_GROUPS, "wait-until", self.name, "--stable", self.zone_flag)

    def delete_slice(self) -> None:
        """Also deletes what an unfinished `create_slice` has left."""
        resources = [
            (_GROUPS, self.name, [f"--zones={self.zone}"], [self.zone_flag]),
            (("resource-policies",), self._resource_name, [], [self._region_flag]),
            (("instance-templates",), self._resource_name, [], []),
        ]
        deleted_count = 0
        for collection, name, list_flags, location_flags in resources:
            if name in self.list_names(*collection, "list", *list_flags) or self.dry_run:
                self.run_command(*collection, "delete", name, "--quiet", *location_flags)
                deleted_count += 1
        if not deleted_count:
            raise InputError(f"Compute Engine has no slice {self.name} in {self.zone}")

    def run_script(self, script: str, worker: str = "all") -> None:
        workers = self._workers
        if worker != "all" and not self.dry_run:
            if int(worker) >= len(workers):
                raise InputError(f"worker={worker}: the slice has {len(workers)} workers")
            workers = [workers[int(worker)]]
        _run_in_parallel(
            lambda name: self.run_command("ssh", name, f"--command={script}", self.zone_flag),
            workers,
        )

    def copy_archive(self, directory: str) -> None:
        def copy_to_worker(name: str) -> None:
            self.run_command("scp", ARCHIVE, f"{name}:", self.zone_flag, cwd=directory)

        first_worker, *other_workers = self._workers
        copy_to_worker(first_worker)  # The first connection creates and registers the SSH key.
        _run_in_parallel(copy_to_worker, other_workers)

    @property
    def _resource_name(self) -> str:
        """A template is global and a policy regional, but a slice's name is unique only by zone."""
        return f"{self.name}-{self.zone}"

    @property
    def _region_flag(self) -> str:
        return f"--region={self.zone.rpartition('-')[0]}"

    @functools.cached_property
    def _workers(self) -> list[str]:
        names = self.list_names(*_GROUPS, "list-instances", self.name, self.zone_flag)
        if not (names or self.dry_run):
            raise InputError(f"the slice {self.name} has no VMs: delete it, and create it again")
        return sorted(names) or ["EACH_WORKER"]

    def _create_workload_policy(self, hardware: slices.Slice) -> str:
        """Returns its URL. The policy joins the group's VMs into one slice."""
        target = (self._resource_name, self._region_flag)
        flags = ("--type=high-throughput", f"--accelerator-topology={hardware.topology_name}")
        self.run_command("resource-policies", "create", "workload-policy", *target, *flags)
        describe_arguments = ("resource-policies", "describe", *target, "--format=value(selfLink)")
        url = self.run_command(*describe_arguments, capture_output=True)
        return url.strip() or "POLICY_URL"  # A dry run has none.


def _list_machine_flags(hardware: slices.Slice, disk_gib: int) -> list[str]:
    if hardware.generation.name not in _MACHINES:
        raise InputError(
            f"api=compute has only {' and '.join(_MACHINES)}; use api=tpu for {hardware.name}"
        )
    machine_type, disk_type = _MACHINES[hardware.generation.name]
    return [
        f"--machine-type={machine_type.format(hardware.chips_per_host)}",
        *(["--threads-per-core=1"] if hardware.chips_per_host == 8 else []),  # Google requires it.
        f"--boot-disk-type={disk_type}",
        f"--boot-disk-size={validate_argument('disk_gib', str(disk_gib), '[1-9][0-9]*')}GB",
        *_TEMPLATE_FLAGS,
    ]


def _list_provisioning_flags(spot: bool, flex_start: str, reservation: str) -> list[str]:
    if sum(map(bool, (spot, flex_start, reservation))) > 1:
        raise InputError("give only one of spot, flex_start and reservation")
    if spot:
        return ["--provisioning-model=SPOT", "--instance-termination-action=STOP"]
    if flex_start:
        duration = validate_argument("duration, such as 12h or 7d", flex_start, "([0-9]+[dhms])+")
        flags = ["--provisioning-model=FLEX_START", f"--max-run-duration={duration}"]
    elif reservation:
        validate_argument("reservation", reservation, "[a-z][a-zA-Z0-9/-]*")
        flags = ["--provisioning-model=RESERVATION_BOUND", "--reservation-affinity=specific"]
        flags += [f"--reservation={reservation}"]
    else:
        return []
    return [*flags, "--instance-termination-action=DELETE"]


def _run_in_parallel(function: Callable[[str], object], workers: Sequence[str]) -> None:
    """Waits for every worker, and then raises the first error."""
    with ThreadPoolExecutor(_MAX_CONNECTIONS) as executor:
        futures = [executor.submit(function, worker) for worker in workers]
    for future in futures:
        future.result()

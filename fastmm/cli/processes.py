"""How many processes a command runs in, and starting them."""

from collections.abc import Callable

from fastmm.api import launching
from fastmm.cli.flags import Given
from fastmm.utils import processes

_ON_OWN_DEVICE = (None, "cuda", "unsloth", "unsloth_balanced")  # the device maps that give each process its own GPU


def count_for(flags: Given) -> int:
    """The number of processes: an outer launcher's, or `--processes`, or one for each GPU, or one for a device map."""
    asked, device_map = flags.get("processes"), flags.get("device_map")
    on_cpu = bool(flags.get("use_cpu")) or not launching.visible_gpus()
    count = launching.count_to_run(asked, "--processes ", on_cpu)
    if device_map in _ON_OWN_DEVICE or (on_cpu and device_map == "cpu") or processes.launched_count():
        return count
    if asked not in (None, 1):
        raise ValueError(
            f"--device_map {device_map} places one model, and --processes {asked} would give each process a copy on "
            "its own device. Leave one of the two out."
        )
    return 1


def run_in(count: int, work: Callable[[Given], None], flags: Given, advice: str = "") -> None:
    """Do a command's work in that many processes. Under an outer launcher, this is one of them already."""
    if count == 1 or processes.launched_count():
        work(flags)
    else:
        launching.call_in_processes(count, work, flags, advice=advice)

"""What every part is given: the table that it writes to, and the size that it runs at."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from measure import DEVICE, table_row

HEADER = ("Part", "What", "Against", "Its figure", "fastmm", "Outcome")
FAILED = "FAILED"
PEERS = {"unsloth": "Unsloth", "stock": "stock TRL"}  # the table's name for each


@dataclass(frozen=True)
class StepOptions:
    """How the parts that time whole steps are run."""

    sides: tuple[str, ...] = ("fastmm", *PEERS)
    steps: int = 3  # on each side, with the first
    dtype: torch.dtype | None = None  # leaves out the cases in the other dtypes
    together: bool = False  # the sides run at once, and only each one's last step has the card alone
    profiles: Path | None = None  # the folder for profiles of fastmm's side
    unsloth_packages: Path | None = None  # unpacked from the kit. Otherwise Unsloth must be installed.


@dataclass(frozen=True)
class Context:
    part: str
    output: Path  # the Markdown table
    folder: Path  # for checkpoints and caches. The parts of one run share it.
    small: bool  # tiny models and few tokens, to rehearse on a CPU
    is_kept: bool = False  # the folder outlives this run, and other runs may be using it now
    deadline: float = math.inf  # the `time.time()` at which the part is stopped
    step_options: StepOptions = StepOptions()

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def add_row(self, what: str, against: str = "", theirs: str = "", ours: str = "", outcome: str = "") -> None:
        """Write one row at once, so that it survives a crash or a time limit."""
        cells = []
        for cell in (self.part, what, against, theirs, ours, outcome):
            cells.append(" ".join(cell.replace("|", "/").split()))
        line = table_row(cells)
        with self.output.open("a", encoding="utf-8") as file:
            print(line, file=file)
        print(line, flush=True)

    def add_timing(self, what: str, against: str, theirs: float, ours: float) -> None:
        self.add_row(what, against, format_seconds(theirs), format_seconds(ours), f"{theirs / ours:.2f}x the speed")

    def add_verdict(self, what: str, against: str, theirs: str, ours: str, passed: bool) -> None:
        self.add_row(what, against, theirs, ours, "passed" if passed else FAILED)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """An error in the block becomes a failed row, and the part goes on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - finding what fails on this device is the purpose
            self.add_row(what, ours=describe_error(error), outcome=FAILED)

    @contextmanager
    def attempt_peer(self, what: str, peer: str) -> Iterator[None]:
        """An error in the block is the peer's. That is a result, and not a failure of the check."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - as above
            self.add_row(what, peer, describe_error(error), outcome="the peer did not run")


def has_failures(output: Path) -> bool:
    return f"| {FAILED} |\n" in output.read_text(encoding="utf-8")


def describe_error(error: Exception) -> str:
    """The start of the message, for the table. The whole traceback goes to standard error."""
    traceback.print_exception(error)
    if isinstance(error, ChildProcessError):  # its message describes another process's error
        return str(error)[:300]
    return f"{type(error).__name__}: {error}"[:200]


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.2f} ms"
    return f"{seconds:.2f} s"


def format_precision(bits: int | None, dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if bits is None:
        return f"unquantised in {name}"
    return f"{bits}-bit in {name}"


def half_dtypes() -> list[torch.dtype]:
    """The 16-bit dtypes that this device has. The last is the one that fastmm would choose on a GPU."""
    if DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return [torch.float16]
    return [torch.float16, torch.bfloat16]


def gpu_is_smaller_than(size: float) -> bool:
    return DEVICE == "cuda" and torch.cuda.get_device_properties(0).total_memory < size

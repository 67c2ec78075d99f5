"""What the benchmarks of the functions on arrays share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they hold NumPy to old kernels
    os.environ.pop(variable, None)
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "20"  # or its threads spin on through the next turn
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import ml_dtypes  # noqa: E402
import numkong  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from binding import BUILD, DTYPES, address, array, c, ffi, made, ok, open_device  # noqa: E402

__all__ = ["DTYPES", "array", "c", "ffi", "made", "ok", "open_device"]

TURNS, SECONDS_PER_TURN = 5, 0.01
Runner = Callable[[int], object]  # takes how many times to run

ffi.cdef("""hst_status repeat_call(const char *, int64_t, hst_array, hst_array, hst_array,
                                   const void *, const hst_packed *);
            bool pass_over_memory(const char *, void *, void *, int64_t);""")
calls = ffi.dlopen(str(BUILD / "libcalls.so"))


def limits() -> dict[str, float]:
    return json.loads(subprocess.check_output([BUILD / "limits"]))


def label(dtype: torch.dtype) -> str:
    return ffi.string(c.hst_dtype_name(DTYPES[dtype])).decode()


def as_numpy(x: torch.Tensor) -> np.ndarray:
    name = str(x.dtype).removeprefix("torch.")
    return x.view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name))


def kong_dtype(dtype: torch.dtype) -> str:
    return label(dtype).replace("fp", "f").replace("i32", "int32")


def as_kong(x: torch.Tensor) -> numkong.Tensor:
    return numkong.from_pointer(x.data_ptr(), tuple(x.shape), kong_dtype(x.dtype), owner=x)


def from_c(
    function: str,
    tensors: list[torch.Tensor],
    options: object = ffi.NULL,
    packed: object = ffi.NULL,
    device: object = ffi.NULL,
) -> Runner:
    """`tensors` are the output, x and y."""
    return lambda repeats: ok(
        calls.repeat_call(
            function.encode(), repeats, *[array(x, device) for x in tensors], options, packed
        )
    )


def from_python(function: Callable[[], object]) -> Runner:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            function()

    return run


MEMORY = torch.ones(2, 1 << 28, dtype=torch.uint8)


def over_memory(kind: str) -> tuple[Runner, int]:
    """A plain read, copy or update of memory, and the bytes that it reads and writes."""
    size, to, source = MEMORY.shape[1], *map(address, MEMORY)
    run = from_python(lambda: calls.pass_over_memory(kind.encode(), to, source, size))
    return run, size if kind == "read" else 2 * size


def seconds(run: Runner, repeats: int) -> float:
    began = time.perf_counter()
    run(repeats)
    return (time.perf_counter() - began) / repeats


def race(runners: dict[str, Runner]) -> dict[str, float]:
    """Median seconds per call, in turns. One that is far too slow to matter runs only once."""
    times, repeats = {}, {}
    for name, run in runners.items():
        first = seconds(run, 1)
        if first < SECONDS_PER_TURN:
            first = seconds(run, 10)
        times[name], repeats[name] = [first], max(int(SECONDS_PER_TURN / first), 1)
    fastest_peer = sorted(t for (t,) in times.values())[1]
    for _ in range(TURNS):
        for name, run in runners.items():
            if times[name][0] < max(3 * fastest_peer, 5 * SECONDS_PER_TURN):
                times[name].append(seconds(run, repeats[name]))
    return {
        name: statistics.median(all_times[1:] or all_times) for name, all_times in times.items()
    }

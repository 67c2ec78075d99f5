"""Whole training steps beside PyTorch's, in turns. docs/performance.md has the method."""

import argparse
import importlib.metadata
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("HALFSTEP_BUILD", ROOT / "build"))
MODELS = {"tiny": (4, 128, 4, 256), "small": (6, 384, 6, 256), "gpt2-124m": (12, 768, 12, 50257)}
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
WARMUP, TURNS = 3, 3


@dataclass
class Case:
    model: str
    batch: int
    length: int
    steps: int  # timed in each turn

    def __str__(self) -> str:
        return f"{self.model} {self.batch}x{self.length}"

    def flops(self) -> float:
        """Forward and backward, with only the causal half of attention."""
        layers, width, _, vocabulary = MODELS[self.model]
        per_token = layers * (12 * width + self.length) * width + vocabulary * width
        return 6.0 * per_token * self.batch * self.length


CASES = {
    "cpu": [
        Case("tiny", 12, 64, 40),
        Case("tiny", 32, 128, 10),
        Case("small", 8, 256, 5),
        Case("gpt2-124m", 4, 64, 3),
        Case("gpt2-124m", 4, 256, 2),
    ],
    "cuda": [
        Case("tiny", 32, 128, 60),
        Case("small", 64, 256, 40),
        Case("gpt2-124m", 4, 256, 30),
        Case("gpt2-124m", 16, 1024, 20),
    ],
}


@dataclass
class Column:
    """One way to run PyTorch. Its time is that of the fastest of its modes."""

    title: str
    modes: list[str]
    env: dict[str, str]


COLUMNS = {
    "cpu": [
        Column("PyTorch", ["eager", "default"], {}),
        Column("Allocator tuned", ["eager", "default"], TUNED_ALLOCATOR),
    ],
    "cuda": [
        Column("Eager", ["eager"], {}),
        Column("Compiled", ["default", "reduce-overhead"], {}),
    ],
}


def environment(extra: dict[str, str]) -> dict[str, str]:
    """Without the settings that hold OpenBLAS to old kernels."""
    return {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | extra


def time_halfstep(case: Case, precision: str, device: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_bytes(bytes(random.choices(range(32, 127), k=20 * (case.length + 1))))
        options = {
            "model": case.model,
            "batch": case.batch,
            "seq": case.length,
            "precision": precision,
            "steps": WARMUP + case.steps,
            "device": device,
            "threads": threads,
            "eval-every": 0,
            "out": folder,
        }
        command = [
            BUILD / "halfstep",
            "train",
            text,
            "--no-save",
            *(f"--{k}={v}" for k, v in options.items()),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
    return statistics.median(line["ms"] for line in lines[WARMUP:-1] if not line["skipped"])


class Peer(subprocess.Popen[str]):
    """A PyTorch process, which sleeps between its turns."""

    def __init__(self, case: Case, settings: dict[str, object], env: dict[str, str]) -> None:
        positions = 1024 if case.model == "gpt2-124m" else case.length
        job = (
            vars(case)
            | settings
            | {"model": MODELS[case.model], "positions": positions, "warmup": WARMUP}
        )
        command = [sys.executable, ROOT / "bench/torch_step.py", json.dumps(job)]
        super().__init__(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment(env)
        )

    def await_ready(self) -> None:
        if self.stdout.readline() != "ready\n":
            raise RuntimeError(f"PyTorch failed on {self.args[-1]}")

    def time(self) -> float:
        print(file=self.stdin, flush=True)
        return float(self.stdout.readline())


def compare(
    case: Case, precisions: list[str], peer_precision: str, peak: float, options: argparse.Namespace
) -> None:
    device, threads = options.device, options.threads
    settings = {"precision": peer_precision, "device": device, "threads": threads}
    with ExitStack() as stack:
        groups = [
            [
                stack.enter_context(Peer(case, settings | {"mode": mode}, column.env))
                for mode in (["eager"] if options.no_compile else column.modes)
            ]
            for column in COLUMNS[device]
        ]
        for peer in itertools.chain(*groups):
            peer.await_ready()
        turns = [
            (
                {p: time_halfstep(case, p, device, threads) for p in precisions},
                [min(peer.time() for peer in group) for group in groups],
            )
            for _ in range(TURNS)
        ]
    for precision in precisions:
        ours = statistics.median(mine[precision] for mine, _ in turns)
        cells = [str(case), f"{precision} / {peer_precision}", f"{ours:.4g}"]
        for i in range(len(groups)):
            ratio = statistics.median(theirs[i] / mine[precision] for mine, theirs in turns)
            cells += [f"{statistics.median(theirs[i] for _, theirs in turns):.4g}", f"{ratio:.2f}x"]
        cells.append(f"{case.flops() / ours / 1e6 / peak:.0%}" if peak else "")
        print("|", " | ".join(cells), "|", flush=True)


def measure_limits(device: str, threads: int) -> dict[str, float]:
    command = (
        [BUILD / "limits"] if device == "cpu" else [sys.executable, ROOT / "bench/gpu_limits.py"]
    )
    return json.loads(
        subprocess.check_output(command, env=environment({"OMP_NUM_THREADS": str(threads)}))
    )


def pairings(device: str, limits: dict[str, float]) -> list[tuple[list[str], str]]:
    """Our precisions, each group with the PyTorch precision that it is held against."""
    if device == "cuda":
        return [(["bf16"], "bf16"), (["fp16"], "fp16")]
    # PyTorch's fp16 on a CPU is a slow fallback, and so is its bf16 without the instructions.
    if limits["bf16"]:
        return [(["bf16"], "bf16"), (["fp16", "fp32"], "fp32")]
    return [(["bf16", "fp16", "fp32"], "fp32")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=CASES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--no-compile", action="store_true", help="keep PyTorch eager everywhere")
    options = parser.parse_args()

    limits = measure_limits(options.device, options.threads)
    print(f"PyTorch {importlib.metadata.version('torch')}, {options.threads} threads.")
    print(f"Peaks in GFLOP/s: {limits}\n")
    titles = [f"{column.title}, ms | Ratio" for column in COLUMNS[options.device]]
    print("| Step | Ours / PyTorch's | ms |", " | ".join(titles), "| Of peak |")
    print("|---" * 8 + "|")
    for case in CASES[options.device]:
        for precisions, peer_precision in pairings(options.device, limits):
            if options.only in str(case):
                compare(case, precisions, peer_precision, limits[peer_precision], options)


if __name__ == "__main__":
    main()

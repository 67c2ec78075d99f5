"""Whole training steps beside PyTorch's, in turns within one run. docs/performance.md has the method."""

import argparse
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


CASES = [
    Case("tiny", 12, 64, 40),
    Case("tiny", 32, 128, 10),
    Case("small", 8, 256, 5),
    Case("gpt2-124m", 4, 64, 3),
    Case("gpt2-124m", 4, 256, 2),
]


def environment(extra: dict[str, str]) -> dict[str, str]:
    """Without the settings that hold OpenBLAS to old kernels."""
    return {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | extra


def time_halfstep(case: Case, precision: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_bytes(bytes(random.choices(range(32, 127), k=20 * (case.length + 1))))
        options = {
            "model": case.model,
            "batch": case.batch,
            "seq": case.length,
            "precision": precision,
            "steps": WARMUP + case.steps,
            "threads": threads,
            "eval-every": 0,
            "out": folder,
        }
        command = [
            ROOT / "build/halfstep",
            "train",
            text,
            *(f"--{k}={v}" for k, v in options.items()),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
    return statistics.median(line["ms"] for line in lines[WARMUP:-1] if not line["skipped"])


class Peer(subprocess.Popen[str]):
    """A PyTorch process, which sleeps between its turns."""

    def __init__(
        self, case: Case, precision: str, threads: int, mode: str, env: dict[str, str]
    ) -> None:
        job = vars(case) | {
            "model": MODELS[case.model],
            "positions": 1024 if case.model == "gpt2-124m" else case.length,
            "precision": precision,
            "threads": threads,
            "mode": mode,
            "device": "cpu",
            "warmup": WARMUP,
        }
        command = [sys.executable, ROOT / "bench/torch_step.py", json.dumps(job)]
        super().__init__(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment(env)
        )
        if self.stdout.readline() != "ready\n":
            raise RuntimeError(f"PyTorch failed on {case}")

    def time(self) -> float:
        print(file=self.stdin, flush=True)
        return float(self.stdout.readline())


def compare(
    case: Case, precisions: list[str], peer_precision: str, peak: float, options: argparse.Namespace
) -> None:
    modes = ["eager"] if options.no_compile else ["eager", "default"]
    with ExitStack() as stack:
        peers = [
            [
                stack.enter_context(Peer(case, peer_precision, options.threads, m, env))
                for m in modes
            ]
            for env in ({}, TUNED_ALLOCATOR)
        ]
        turns = [
            (
                {p: time_halfstep(case, p, options.threads) for p in precisions},
                [min(peer.time() for peer in group) for group in peers],
            )
            for _ in range(TURNS)
        ]
    for precision in precisions:
        ours = statistics.median(mine[precision] for mine, _ in turns)
        cells = [str(case), f"{precision} / {peer_precision}", f"{ours:.1f}"]
        for i in range(len(peers)):
            ratio = statistics.median(theirs[i] / mine[precision] for mine, theirs in turns)
            cells += [f"{statistics.median(theirs[i] for _, theirs in turns):.1f}", f"{ratio:.2f}x"]
        cells.append(f"{case.flops() / ours / 1e6 / peak:.0%}" if peak else "")
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()

    threads = {"OMP_NUM_THREADS": str(options.threads)}
    limits = json.loads(subprocess.check_output([ROOT / "build/limits"], env=environment(threads)))
    version = subprocess.check_output(
        [sys.executable, "-c", "import torch; print(torch.__version__)"], text=True
    )
    print(
        f"PyTorch {version.strip()}, {options.threads} threads. Peaks in GFLOP/s and GB/s: {limits}\n"
    )
    print(
        "| Step | Ours / PyTorch's | ms | PyTorch, ms | Ratio | Allocator tuned, ms | Ratio | Of peak |"
    )
    print("|---" * 8 + "|")
    for case in CASES:
        if options.only not in str(case):
            continue
        # PyTorch's fp16 on a CPU is a slow fallback, and so is its bf16 without the instructions.
        if limits["bf16"]:
            compare(case, ["bf16"], "bf16", limits["bf16"], options)
        at_fp32_rate = ["fp16", "fp32"] if limits["bf16"] else ["bf16", "fp16", "fp32"]
        compare(case, at_fp32_rate, "fp32", limits["fp32"], options)


if __name__ == "__main__":
    main()

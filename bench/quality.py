"""The tiny recipe's held-out loss under every level, scaler and storage, on any text."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(os.environ.get("HALFSTEP_BUILD", Path(__file__).resolve().parent.parent / "build"))
# Options, and the bytes per parameter of weights, gradients and optimizer state.
SETTINGS = [
    ("--precision fp32", 16),
    ("--precision bf16", 18),
    ("--precision fp16", 18),
    ("--precision fp16 --scaler fixed", 18),
    ("--precision fp16 --scaler adaptive", 18),
    ("--precision bf16 --opt-level O2", 16),
    ("--precision fp16 --opt-level O2", 16),
    ("--precision bf16 --opt-level O2 --weights split", 14),
    ("--precision bf16 --opt-level O2 --weights split --moments bf16", 10),
    ("--precision bf16 --opt-level O2 --weights split --moments 8bit", 8.03),
    ("--precision bf16 --opt-level O3", 12),
    ("--precision fp16 --opt-level O3", 12),
    ("--precision bf16 --opt-level O3 --moments 8bit", 6.03),
]


def held_out_loss(text: str, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            BUILD / "halfstep",
            "train",
            text,
            "--no-save",
            "--eval-every=0",
            "--out",
            folder,
        ]
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "log.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to halfstep.")
    parser.add_argument("text")
    arguments, others = parser.parse_known_args()
    print("| Options | Bytes per parameter | `val_loss` |\n|---|---|---|")
    for options, size in SETTINGS:
        loss = held_out_loss(arguments.text, [*options.split(), *others])
        print(f"| `{options}` | {size} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()

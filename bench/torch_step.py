"""Times PyTorch's training step: builds the model, then answers each line of input with one
median in milliseconds, so that its turns can alternate with halfstep's."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from reference_gpt2 import GPT2, adamw


def main() -> None:
    job = json.loads(sys.argv[1])
    layers, width, heads, vocabulary = job["model"]
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job["precision"]]
    device = job["device"]
    torch.set_num_threads(job["threads"])
    padded = -(-vocabulary // 64) * 64
    model = GPT2(layers, width, heads, padded, job["positions"]).to(device)
    optimizer = adamw(model, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    forward = model if job["mode"] == "eager" else torch.compile(model, mode=job["mode"])
    tokens, targets = torch.randint(vocabulary, (2, job["batch"], job["length"]), device=device)

    def step() -> float:
        began = time.perf_counter()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = forward(tokens, targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
        return 1e3 * (time.perf_counter() - began)

    for _ in range(job["warmup"]):
        step()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(statistics.median(step() for _ in range(job["steps"])), flush=True)


if __name__ == "__main__":
    main()

"""Checkpoints and policies as files: stopping, killing and resuming the command."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from binding import BUILD, ROOT, HalfstepError, c, ffi, ok
from safetensors.torch import load_file

RUN = "--steps 60 --batch 2 --seq 16 --dropout 0.1 --eval-every 7 --deterministic".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "LICENSE", "text.txt")
    return tmp_path


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([BUILD / "halfstep", "train", *arguments], **pipes, **options)


def finish(*arguments, status=0, **options):
    output, errors = (process := start(*arguments, **options)).communicate()
    assert process.returncode == status, errors
    return output + errors


def log_of(run):
    lines = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "ms"} for line in lines]


def state_of(run):
    tensors = load_file(run / "checkpoint.safetensors")
    return {key: bytes(tensor.view(torch.uint8).numpy()) for key, tensor in tensors.items()}


def await_step(process, run, step):
    log = run / "log.jsonl"
    while process.poll() is None and not (log.exists() and f'"step": {step},' in log.read_text()):
        time.sleep(0.001)


@pytest.mark.parametrize(
    "options",
    [
        "--precision fp16 --loss-scale 1e8 --mixed-until 45",
        "--opt-level O3 --moments 8bit",
        "--opt-level O2 --precision fp16 --scaler adaptive --accumulate 2",
        "--opt-level O2 --weights split --moments bf16 --optimizer sgd --momentum 0.9",
    ],
)
def test_a_killed_run_ends_byte_for_byte_like_a_whole_one(folder, target, device, options):
    dice, arguments = (
        random.Random(options),
        ["text.txt", *RUN, "--device", target, *options.split()],
    )
    finish(*arguments, "--out", "whole")
    process = start(*arguments, "--out", "broken", "--save-every", "9")
    for step in sorted(dice.sample(range(1, 55), 5)):
        await_step(process, folder / "broken", step)
        time.sleep(dice.random() * 0.01)
        process.kill()
        assert process.communicate()[1] == ""
        process = start("--resume", "broken", "--threads", dice.choice("123"))
    assert process.communicate()[1] == "" and process.returncode == 0
    assert log_of(folder / "broken") == log_of(folder / "whole")
    assert state_of(folder / "broken") == state_of(folder / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_saves_and_stops(folder, number):
    process = start("text.txt", *RUN, "--steps", "100000", "--out", "a")
    await_step(process, folder / "a", 3)
    process.send_signal(number)
    output = process.communicate()[0]
    step = log_of(folder / "a")[-1]["step"]
    assert process.returncode == -number and f"stopped after step {step}, and saved" in output

    process = start("--resume", "a")
    await_step(process, folder / "a", step + 1)
    assert "still going" in finish("--resume", "a", status=2)
    process.kill()
    process.communicate()


def test_a_save_that_cannot_be_written_leaves_the_last_one(folder):
    process = start("text.txt", *RUN, "--steps", "100000", "--save-every", "5", "--out", "a")
    await_step(process, folder / "a", 6)
    process.kill()
    process.communicate()
    before = (folder / "a/checkpoint.safetensors").read_bytes()
    limit = len(before) // 2
    errors = finish(
        "--resume",
        "a",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "cannot write a/checkpoint.safetensors: File too large" in errors
    assert (folder / "a/checkpoint.safetensors").read_bytes() == before
    assert sorted(path.name for path in (folder / "a").iterdir()) == [
        "checkpoint.safetensors",
        "log.jsonl",
    ]


def test_a_resume_refuses_what_would_change_the_run(folder):
    finish("text.txt", *RUN, "--steps", "3", "--out", "a")
    log = log_of(folder / "a")
    assert "--lr cannot change" in finish("--resume", "a", "--lr", "1", status=2)
    assert "is not the text" in finish(ROOT / "README.md", "--resume", "a", status=2)
    (folder / "text.txt").rename("moved.txt")
    assert f"val_loss   {log[-1]['val_loss']:.4f}" in finish("moved.txt", "--resume", "a")
    assert log_of(folder / "a") == log

    with (folder / "a/checkpoint.safetensors").open("r+b") as file:
        file.seek(-1000, 2)
        file.write(b"damage")
    assert "checksum does not match" in finish("moved.txt", "--resume", "a", status=2)


def test_version_1_files_still_open():
    """A master of 1 + 2^-20 under an fp16 weight, after one step of AdamW."""
    weight, master, report = ffi.new("uint16_t *"), ffi.new("float *"), ffi.new("hst_step_report *")
    optimizer = c.hst_optimizer_new(cpu := c.hst_device_new(ffi.NULL), ffi.NULL, ffi.NULL)
    ok(c.hst_optimizer_add(optimizer, b"w", ffi.new("hst_buffers *", [1, weight, c.HST_FP16])))
    ok(c.hst_optimizer_load(optimizer, bytes(ROOT / "tests/stored/optimizer-1.safetensors")))
    ok(c.hst_optimizer_get_master(optimizer, b"w", master, 1))
    ok(c.hst_optimizer_report(optimizer, report))
    c.hst_optimizer_free(optimizer)
    c.hst_device_free(cpu)
    assert (weight[0], master[0], report.applied_steps) == (0x3C00, 1 + 2**-20, 1)

    policy = ffi.new("hst_policy *")
    ok(c.hst_policy_load(bytes(ROOT / "tests/stored/policy-1.json"), policy))
    assert (policy.parameters, policy.moments, policy.layer_count) == (
        c.HST_FP16,
        c.HST_MOMENTS_8BIT,
        1,
    )


def documented_policy():
    return (ROOT / "docs/files.md").read_text().split("```json\n")[1].split("```")[0]


def test_the_documented_policy_trains_and_round_trips(folder):
    (folder / "policy.json").write_bytes(
        ("\ufeff" + documented_policy()).replace("\n", "\r\n").encode()
    )
    assert "fp16 weights with fp32 masters; 8-bit moments" in finish(
        "text.txt", *RUN, "--steps", "2", "--policy", "policy.json"
    )
    first, second = ffi.new("hst_policy *"), ffi.new("hst_policy *")
    ok(c.hst_policy_load(b"policy.json", first))
    ok(c.hst_policy_save(b"saved.json", first))
    ok(c.hst_policy_load(b"saved.json", second))
    assert ffi.string(c.hst_policy_to_json(first)) == ffi.string(c.hst_policy_to_json(second))
    saved, given = json.loads((folder / "saved.json").read_text()), json.loads(documented_policy())
    assert saved["layers"] == given["layers"] and saved["ops"].items() >= given["ops"].items()
    assert saved["scaler"]["initial_scale"] == 32768 and saved["scaler"]["strategy"] == "adaptive"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"forwrd": "fp16"}', 'unknown key "forwrd"'),
        ('{"scaler": {"grow": 2}}', 'unknown key "scaler.grow"'),
        ('{"ops": {"conv9d": "fp32"}}', 'unknown op "conv9d"'),
        ('{"ops": ["exp"]}', "must be an object"),
        ('{"moments": "4bit"}', "fp32, bf16 or 8bit"),
        ('{"level": "O2"}', 'needs "forward" to be bf16 or fp16'),
        ('{"forward": "fp16", "scaler": {"backoff": 2}}', "backoff is 2"),
        ('{"forward": "fp16", "forward": "bf16"}', "duplicate"),
        ('{"version": 2}', "the newest"),
        ("[" * 100_000, "depth"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_policy_is_refused_by_name(text, cause):
    with pytest.raises(HalfstepError, match=cause):
        ok(c.hst_policy_from_json(text.encode(), ffi.new("hst_policy *")))

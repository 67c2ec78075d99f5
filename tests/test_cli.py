"""The halfstep command, as a user runs it."""

import json
import math
import os
import pty
import subprocess

import pytest
from binding import BUILD, ROOT

TEXT = (ROOT / "LICENSE").read_text() + "Zażółć gęślą jaźń, 千里の道も一歩から\n"
QUICK = ["--steps", "5", "--batch", "2", "--seq", "16"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


def halfstep(*arguments, **options):
    return subprocess.run(
        [BUILD / "halfstep", *arguments], capture_output=True, text=True, **options
    )


def train(folder, out, *arguments, file="text.txt", **options):
    result = halfstep("train", file, "--out", out, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout, [json.loads(line) for line in (folder / out / "log.jsonl").open()]


def losses(log):
    return [line.get("loss", line.get("val_loss")) for line in log]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_learns_and_logs(folder, precision):
    output, log = train(
        folder,
        "a/b",
        "--precision",
        precision,
        "--steps",
        "60",
        "--batch",
        "4",
        "--eval-every",
        "25",
        "--dropout",
        "0.1",
        "--sample",
        "30",
    )
    steps = [line for line in log if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 61))
    assert set(steps[0]) == {"step", "loss", "grad_norm", "scale", "skipped", "ms"}
    assert steps[0]["scale"] == (65536 if precision == "fp16" else 1)
    assert steps[0]["loss"] == pytest.approx(math.log(256), abs=0.3)
    assert [line["step"] for line in log if "val_loss" in line] == [25, 50, 60]
    assert log[-1]["val_loss"] < 3.8
    assert f"{log[-1]['val_loss']:.4f}" in output and "sample" in output
    assert "\r" not in output and "\033" not in output


@pytest.mark.parametrize(
    "options",
    [
        "--opt-level O2 --precision fp16 --scaler adaptive",
        "--opt-level O2 --weights split --moments bf16",
        "--opt-level O3 --moments 8bit",
        "--opt-level O3 --precision fp16 --clip-value 0.5",
        "--precision fp16 --keep-fp32 attention,h.1.mlp --mixed-until 10",
        "--batch 2 --accumulate 2 --precision fp16 --loss-scale 1e9",
    ],
)
def test_every_setting_follows_fp32(folder, options):
    common = ["--steps", "20", "--batch", "4", "--seq", "32", "--no-save"]
    expected = losses(train(folder, "a", *common, "--opt-level", "O0")[1])
    assert losses(train(folder, "b", *common, *options.split())[1]) == pytest.approx(
        expected, abs=0.02
    )


def test_a_scale_that_is_too_high_loses_no_batch(folder):
    options = [*QUICK, "--precision", "fp16", "--loss-scale", "4294967296"]
    output, (first, *_) = train(folder, "a", *options)
    assert not first["skipped"] and first["scale"] * 2 ** first["retries"] == 2**32
    assert first["overflow"] == {"pass": "backward", "op": "linear_cross_entropy", "layer": "wte"}
    assert f"0 skipped, {first['retries']} retries" in output
    assert all(line["skipped"] for line in train(folder, "b", *options, "--no-retry")[1][:-1])


def test_the_seed_fixes_the_run(folder):
    runs = [losses(train(folder, out, *QUICK, "--seed", out[0])[1]) for out in ("1a", "1b", "2")]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    "saved",
    [TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), "\ufeff" + TEXT],
    ids=["crlf", "cr", "bom"],
)
def test_text_as_editors_save_it(folder, saved):
    (folder / "saved.txt").write_bytes(saved.encode())
    assert losses(train(folder, "a", *QUICK, file="saved.txt")[1]) == losses(
        train(folder, "b", *QUICK)[1]
    )


def test_text_from_a_pipe(folder):
    piped = train(folder, "a", *QUICK, file="/dev/stdin", input=TEXT)[1]
    assert losses(piped) == losses(train(folder, "b", *QUICK)[1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train missing.txt", "cannot open missing.txt: No such file"),
        ("train \033[2Jmissing", "cannot open ?[2Jmissing"),
        ("train empty.txt", "empty.txt is empty"),
        ("train short.txt", "too short: it has 649 bytes"),
        ("train utf16.txt", "not UTF-8 text (byte 0xFF at offset 0)"),
        ("train latin1.txt", "not UTF-8 text (byte 0xE9 at offset 3)"),
        ("train binary.txt", "not UTF-8 text (byte 0x00 at offset 2)"),
        ("train .", "Is a directory"),
        ("train", "train needs a FILE"),
        ("train text.txt --speed 3", "unknown option --speed"),
        ("train text.txt --steps", "--steps needs a value"),
        ("train text.txt --steps 1e3", 'not "1e3"'),
        ("train text.txt --batch 0", "--batch takes a whole number from 1"),
        ("train text.txt --lr nan", "--lr takes a number"),
        ("train text.txt --lr -1", "learning rate is -1"),
        ("train text.txt --dropout 1", "dropout is 1"),
        ("train text.txt --precision fp8", "fp32, bf16 or fp16"),
        ("train text.txt --precision i32", "fp32, bf16 or fp16"),
        ("train text.txt --model huge", "tiny, small or gpt2-124m"),
        ("train text.txt --model gpt2-124m --seq 1025", "up to 1024 tokens"),
        ("train text.txt --model gpt2-124m --batch 2000000", "GiB of memory"),
        ("train text.txt --threads 9999", "the limit is 256"),
        ("train text.txt --out text.txt/run", "Not a directory"),
        ("train text.txt --opt-level O4", "O0, O1, O2 or O3"),
        ("train text.txt --opt-level O2 --precision fp32", "O2 does not go with fp32"),
        ("train text.txt --weights split", "fp32 weights go with fp32 parameters"),
        ("train text.txt --opt-level O2 --precision fp16 --weights split", "need bf16"),
        ("train text.txt --scaler fast", "fixed, dynamic or adaptive"),
        ("train text.txt --optimizer lion", "adamw, adam or sgd"),
        ("train text.txt --momentum 0.9", "except in SGD"),
        ("train text.txt --keep-fp32 h.4", 'no op or layer "h.4"'),
        ("train text.txt --policy short.txt", "short.txt: line 1"),
        ("train text.txt --device cuda:x", "unknown device"),
        ("train --resume nowhere", "cannot open nowhere/checkpoint.safetensors"),
        ("fit text.txt", 'unknown command "fit"'),
        ("", "no command"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(folder, arguments, cause):
    files = {
        "empty": b"",
        "short": b"x" * 649,
        "utf16": TEXT.encode("utf-16"),
        "latin1": "café ".encode("latin-1") * 500,
        "binary": b"ab\0" * 500,
    }
    for stem, content in files.items():
        (folder / f"{stem}.txt").write_bytes(content)
    result = halfstep(*arguments.split())
    assert result.returncode in (1, 2) and result.stdout == ""
    assert cause in result.stderr and result.stderr.count("\n") == 1
    assert not (folder / "runs").exists()


def test_the_shortest_file_trains(folder):
    (folder / "shortest.txt").write_text(TEXT[:650])
    assert math.isfinite(train(folder, "a", "--steps", "2", file="shortest.txt")[1][-1]["val_loss"])


def test_an_earlier_run_is_never_overwritten(folder):
    for _ in range(2):
        assert halfstep("train", "text.txt", *QUICK).returncode == 0
    before = (folder / "runs/2/log.jsonl").read_text()
    result = halfstep("train", "text.txt", "--out", "runs/2")
    assert result.returncode == 2 and "earlier run" in result.stderr
    assert (folder / "runs/2/log.jsonl").read_text() == before


def test_a_stall_stops_the_run_with_its_cause(folder):
    result = halfstep("train", "text.txt", "--precision", "fp16", "--lr", "1e7", "--out", "a")
    assert result.returncode == 1
    assert "forward pass overflows on every batch, at " in result.stderr
    last = json.loads((folder / "a/log.jsonl").read_text().splitlines()[-1])
    assert last["overflow"]["pass"] == "forward" and last["scale"] == 65536
    assert last["skipped"] and last["loss"] is None and last["step"] < 100


def test_a_terminal_gets_one_progress_line():
    leader, follower = pty.openpty()
    subprocess.run([BUILD / "halfstep", "train", "text.txt", *QUICK], stdout=follower, check=True)
    output = os.read(leader, 1 << 16).decode()
    os.close(leader), os.close(follower)
    progress = [line for line in output.split("\n") if "left" in line]
    assert len(progress) == 1 and "\rstep 5/5  loss " in progress[0]


def test_help_shows_the_defaults():
    assert "train" in halfstep("--help").stdout
    assert "steps to train for (2000)" in halfstep("train", "--help").stdout

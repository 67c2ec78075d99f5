"""GPT-2's loss, gradients and training against PyTorch."""

import math

import pytest
import torch
from binding import DTYPES, c, ffi, from_c, made, ok, open_device, to_c, write
from reference_gpt2 import GPT2, adamw
from tolerance import FLOATS, assert_close, name, tolerance

LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = CONFIG = (2, 48, 3, 101, 80)
BATCH, LENGTH = 3, 75
# On the way to the first layer's gradient, each block rounds 14 tensors forward and 8 backward.
ROUNDINGS = 22 * LAYERS + 4


class Model:
    """halfstep's GPT-2, holding a PyTorch model's weights."""

    def __init__(self, context, reference, dropout=0.0):
        self.context = context
        self.handle = made(
            c.hst_gpt2_new(context, ffi.new("hst_gpt2_config *", [*CONFIG, dropout]))
        )
        self.parameters = {}
        while (p := c.hst_gpt2_parameter(self.handle, len(self.parameters))) != ffi.NULL:
            self.parameters[ffi.string(c.hst_name_of(p)).decode()] = p
        assert list(self.parameters) == [key for key, _ in reference.named_parameters()]
        for key, value in reference.named_parameters():
            write(self.parameters[key], value.float())

    def train(self, options, batches):
        trainer = made(c.hst_trainer_new(self.context, options))
        for p in self.parameters.values():
            ok(
                c.hst_trainer_add(
                    trainer, p, c.HST_DECAY if c.hst_shape_of(p).rank == 2 else c.HST_NO_DECAY
                )
            )
        tokens, targets = (to_c(self.context, part.int()) for part in batches[0])
        loss = ffi.callback("hst_loss_fn", lambda _: c.hst_gpt2_loss(self.handle, tokens, targets))
        reports = []
        for batch in batches:
            write(tokens, batch[0].int())
            write(targets, batch[1].int())
            reports.append(ffi.new("hst_step_report *"))
            ok(c.hst_train_step(trainer, loss, ffi.NULL, reports[-1]))
        c.hst_trainer_free(trainer)
        return reports


def random_reference():
    """With weights large enough that attention, the GELU and the biases all matter."""
    torch.manual_seed(0)
    reference = GPT2(*CONFIG)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    return reference.double()


def random_batch():
    return torch.randint(VOCABULARY, (2, BATCH, LENGTH))


def recipe(dtype, capture=True):
    options = ffi.new("hst_trainer_options *", c.hst_trainer_defaults(DTYPES[dtype]))
    options.capture = capture
    options.policy.max_grad_norm = 1
    options.optimizer.group.weight_decay = 0.1
    options.optimizer.schedule = [3, 10, 0.1]
    return options


@pytest.mark.parametrize("fusion", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_loss_and_every_gradient(context, dtype, fusion):
    reference = random_reference()
    model, (tokens, targets), scale = Model(context, reference), random_batch(), 1024
    expected = reference(tokens, targets)
    expected.backward()

    c.hst_autocast(context, DTYPES[dtype])
    c.hst_set_fusion(context, fusion)
    loss = c.hst_gpt2_loss(model.handle, to_c(context, tokens.int()), to_c(context, targets.int()))
    ok(c.hst_backward(c.hst_affine(loss, scale, 0)))
    assert_close(from_c(loss), expected.detach(), tolerance(dtype, 1, BATCH * LENGTH), "loss")
    limit = tolerance(dtype, ROUNDINGS, BATCH * LENGTH)
    for key, value in reference.named_parameters():
        assert_close(from_c(c.hst_gradient(model.parameters[key])) / scale, value.grad, limit, key)
    c.hst_gpt2_free(model.handle)


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_training_follows_pytorch(context, dtype):
    reference = random_reference()
    model, batches = Model(context, reference), [random_batch() for _ in range(2)] * 5
    reports = model.train(recipe(dtype), batches)
    c.hst_gpt2_free(model.handle)

    def factor(step):
        return (step + 1) / 3 if step < 3 else 0.55 + 0.45 * math.cos(math.pi * (step - 3) / 7)

    optimizer = adamw(reference, lr=1e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for report, batch in zip(reports, batches, strict=True):
        loss = reference(*batch)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        assert report.outcome == c.HST_STEP_APPLIED
        assert report.learning_rate == pytest.approx(schedule.get_last_lr()[0])
        assert report.loss == pytest.approx(loss.item(), rel=tolerance(dtype, 1, BATCH * LENGTH))
        assert report.grad_norm == pytest.approx(norm.item(), rel=tolerance(dtype, ROUNDINGS))
        optimizer.step()
        schedule.step()
    assert reports[-2].loss < reports[0].loss - 0.3


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_results_depend_on_neither_threads_nor_capture(target, device, dtype):
    reference, batches, outcomes = random_reference(), [random_batch() for _ in range(5)], []
    for threads in (1, 2, 5):
        own_device = open_device(target, threads, deterministic=True)
        context = made(c.hst_context_new(own_device, 3))
        model = Model(context, reference, dropout=0.1)
        model.train(recipe(dtype, capture=threads > 1), batches)
        outcomes.append(torch.cat([from_c(p).flatten() for p in model.parameters.values()]))
        c.hst_gpt2_free(model.handle)
        c.hst_context_free(context)
        c.hst_device_free(own_device)
    assert torch.equal(outcomes[0], outcomes[1]) and torch.equal(outcomes[0], outcomes[2])

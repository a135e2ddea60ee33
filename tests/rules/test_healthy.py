"""Varied programs with nothing wrong. The default config must raise no fault, and change no bit."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

STEPS = 30


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, outputs))


def classify(model, x=None):
    x = torch.randn(16, 6) if x is None else x
    return functional.cross_entropy(model(x), x.flatten(1)[:, :3].argmax(1))


def loop(model, optimizer=None, loss_of=classify, after=lambda step: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(STEPS):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step)
    return model


def frozen_backbone_in_eval_mode():
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), mlp())
    model[0].requires_grad_(False).eval()
    return loop(model)


def backbone_under_no_grad():
    backbone, head = mlp(6, 6).eval(), mlp()

    def loss_of(_):
        with torch.no_grad():
            features = backbone(torch.randn(16, 6))
        return classify(head, features)

    return loop(head, torch.optim.SGD([*backbone.parameters(), *head.parameters()], 0.1), loss_of)


def gradual_unfreezing():
    (model := mlp())[0].requires_grad_(False)
    return loop(model, after=lambda step: model[0].requires_grad_(step >= 15))


def gan():
    maker, critic = mlp(2, 6), mlp(6, 1)
    optimizers = [torch.optim.Adam(part.parameters(), 1e-3) for part in (critic, maker)]
    for step in range(2 * STEPS):
        for weight in critic.parameters() if step else ():
            weight.grad.data.zero_()
        functional.softplus(-critic(torch.randn(16, 6) + 1)).mean().backward()
        fake = maker(torch.randn(16, 2))
        functional.softplus(critic(fake.detach())).mean().backward()
        optimizers[0].step()
        if step > 20:
            optimizers[1].zero_grad()
            functional.softplus(-critic(fake)).mean().backward()
            optimizers[1].step()
    return maker


def idle_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(6, 4), nn.ModuleList(mlp() for _ in range(4))

        def forward(self, x):
            gates = self.router(x).masked_fill(torch.arange(4) > 1, -torch.inf).softmax(-1)
            return sum(gates[:, n, None] * self.experts[n](x) for n in range(2))

    return loop(Mixture())


def long_accumulation_with_clipping():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1, momentum=0.9)
    for step in range(24 * 14):
        (classify(model) / 24).backward()
        if step % 24 == 23:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model


def bfloat16_warm_up_from_zero():
    optimizer = torch.optim.AdamW((model := mlp().bfloat16()).parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e7)
    loss_of = lambda model: classify(model, torch.randn(16, 6).bfloat16())  # noqa: E731
    return loop(model, optimizer, loss_of, lambda _: schedule.step())


def master_weights():
    model = mlp().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.Adam(masters, 1e-5)
    for _ in range(STEPS):
        model.zero_grad()
        classify(model, torch.randn(16, 6).bfloat16()).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
    return model


def teacher_that_is_an_average():
    student = mlp()
    teacher = copy.deepcopy(student).eval()

    def average(_):
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)

    def loss_of(model):
        return classify(model, x := torch.randn(16, 6)) + functional.mse_loss(model(x), teacher(x))

    return loop(student, None, loss_of, average)


def adversarial_examples_made_in_eval_mode():
    def loss_of(model):
        x = torch.randn(16, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(classify(model.eval(), x), x)
        return classify(model.train(), (x + 0.01 * slope.sign()).detach())

    return loop(mlp(), None, loss_of)


def closure():
    optimizer = torch.optim.LBFGS((model := nn.Linear(6, 3)).parameters(), max_iter=3)
    x = torch.randn(200, 6)

    def evaluate():
        optimizer.zero_grad()
        (loss := classify(model, x) + 0.01 * model.weight.square().sum()).backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(evaluate)
    return model


def optimizers_inside_backward():
    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    model = mlp()
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    for _ in range(STEPS):
        classify(model).backward()
    return model


def sparse_embedding_and_recurrence():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(50, 6, sparse=True), nn.LSTM(6, 3, 2, dropout=0.1)

        def forward(self, ids):
            return self.rnn(self.embed(ids))[0][-1]

    sparse = torch.optim.SparseAdam((model := Tagger()).embed.parameters())

    def loss_of(model):
        ids = torch.randint(50, (5, 16))
        return functional.cross_entropy(model(ids), ids[-1] % 3)

    after = lambda _: (sparse.step(), sparse.zero_grad())  # noqa: E731
    return loop(model, torch.optim.Adam(model.rnn.parameters()), loss_of, after)


def residual_network_with_drop_path_and_a_scaler():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
            self.gamma = nn.Parameter(torch.zeros(4, 1, 1))

        def forward(self, x):
            keep = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.9) / 0.9 if self.training else 1
            return x + keep * self.gamma * self.norm(self.conv(x)).relu_()

    model = nn.Sequential(Block(), Block(), nn.Flatten(), nn.Linear(36, 3))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", 2.0**28)
    for step in range(STEPS):
        with torch.autocast("cpu", torch.float16):
            loss = classify(model.train(), torch.randn(8, 4, 3, 3))
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        with torch.inference_mode():
            model.eval()(torch.randn(step % 3 + 1, 4, 3, 3))
    return model


def quantisation_aware():
    from torch.ao.quantization import FakeQuantize

    return loop(nn.Sequential(nn.Linear(6, 6), FakeQuantize(), mlp()))


def compiled_and_checkpointed_loss():
    torch.compiler.reset()
    weighted = torch.compile(lambda logits: logits.logsumexp(1).square(), backend="aot_eager")

    def loss_of(model):
        sizes = weighted(model(torch.randn(16, 6)))
        return checkpoint(lambda x: 256 * next(scales) * x.mean(), sizes, use_reentrant=False)

    scales = iter([1.0] * 2 * STEPS)  # enough for one recomputation a step, and no more
    return loop(mlp(), None, loss_of)


def sweep_of_models():
    return [loop(mlp()) for _ in range(3)][-1]


PROGRAMS = [
    *(frozen_backbone_in_eval_mode, backbone_under_no_grad, gradual_unfreezing, gan, idle_experts),
    *(long_accumulation_with_clipping, bfloat16_warm_up_from_zero, master_weights, closure),
    *(teacher_that_is_an_average, adversarial_examples_made_in_eval_mode, quantisation_aware),
    *(optimizers_inside_backward, sparse_embedding_and_recurrence, sweep_of_models),
    *(residual_network_with_drop_path_and_a_scaler, compiled_and_checkpointed_loss),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_no_fault_and_the_same_weights(verdict, program):
    torch.manual_seed(0)
    expected, trained = program().state_dict(), []
    found = verdict(lambda: trained.append(program()))
    assert (found.fault, found.nothing_watched) == (None, False)
    assert not {"optimizer_reset", "eval_mode"} & {notice.get("check") for notice in found.notices}
    torch.testing.assert_close(trained[0].state_dict(), expected, rtol=0, atol=0)

"""Batches that are unusual but healthy don't make autopilot skip step after step."""

import pytest
import torch
from torch import nn

from ckptwatch import Watcher
from tests.monitor.steps.support import QUICK


def train(loss_at, steps, accumulation=1, wrap=lambda optimizer: optimizer):
    """`loss_at` gets the logits, the labels and the batch's number."""
    torch.manual_seed(0)
    model = nn.Linear(8, 3)
    optimizer = wrap(torch.optim.Adam(model.parameters(), lr=1e-3))
    watcher = Watcher(None, QUICK | {"on_bad_step": "skip"}, model=model, optimizer=optimizer)
    for number in range(steps * accumulation):
        inputs = torch.randn(16, 8)
        loss = loss_at(model(inputs), inputs[:, :3].argmax(1), number)
        loss.backward()
        watcher.step(loss, inputs)
        if (number + 1) % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    watcher.close()
    return watcher


def skipped(watcher):
    return [incident.step for incident in watcher.incidents]


@pytest.mark.parametrize(("weight", "steps"), [(30, [20, 40, 60]), (1e5, [20, 40, 60, 80, 100, 120])])
def test_a_spike_that_keeps_coming_is_part_of_the_data_unless_it_is_vast(weight, steps):
    def loss_at(logits, labels, number):
        is_rare = number > 0 and number % 20 == 0
        return nn.functional.cross_entropy(logits, labels) * (weight if is_rare else 1)

    assert skipped(train(loss_at, 130)) == steps


def test_spikes_in_a_row_are_not():
    def loss_at(logits, labels, number):
        return nn.functional.cross_entropy(logits, labels) * (30 if 20 <= number < 26 else 1)

    assert skipped(train(loss_at, 40)) == list(range(20, 26))


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_batch_whose_labels_are_all_ignored_is_no_bad_step(accumulation):
    def loss_at(logits, labels, number):
        return nn.functional.cross_entropy(logits, labels.fill_(-100) if number % 5 == 2 else labels)

    watcher = train(loss_at, 40, accumulation)
    assert watcher.incidents == [] and watcher.live_checks[-1].verdict == "ok"


def test_a_nan_loss_with_gradients_of_its_own_is_one():
    def loss_at(logits, labels, number):
        return nn.functional.cross_entropy(logits, labels) + (torch.nan if number == 22 else 0)

    assert skipped(train(loss_at, 10, accumulation=4)) == [5]


class Wrapper(torch.optim.Optimizer):
    """Like many a Lookahead, it doesn't run `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.step = inner.step
        self.zero_grad = inner.zero_grad


def test_the_steps_of_a_wrapped_optimizer_are_followed():
    def loss_at(logits, labels, number):
        return nn.functional.cross_entropy(logits, labels) * (torch.nan if number == 10 else 1)

    watcher = train(loss_at, 8, accumulation=2, wrap=Wrapper)
    assert skipped(watcher) == [5] and watcher.live_checks[-1].non_finite == 0

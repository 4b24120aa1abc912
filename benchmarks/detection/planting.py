"""Mistakes and accidents, each done to a running task."""

import copy
import math

import torch
from torch import nn

from benchmarks.detection.training import At, Task


def edit(change, name=None):
    """Change one tensor in place: by default, the model's middle matrix."""
    return lambda task: change(task.net.state_dict()[name or task.net.middle])


def flip_bit(tensor):
    """The top bit of one exponent."""
    tensor.view(-1).view(torch.int32)[tensor.numel() // 3] ^= 1 << 30


def permute(tensor):
    tensor.copy_(tensor[torch.randperm(len(tensor))])


def reinitialise(tensor):
    nn.init.kaiming_uniform_(tensor, a=math.sqrt(5))


def zero_half(tensor):
    tensor[len(tensor) // 2 :] = 0


def reset_head(task):
    task.net.head.reset_parameters()


def spoil(change, batches=math.inf):
    """Pass the next training batches through `change(x, y)`."""

    def plant(task):
        end = task.global_step + batches
        task.spoil = lambda x, y: change(x, y) if task.global_step < end else (x, y)

    return plant


def set_option(name, change):
    def plant(task):
        for group in task.trainer.optimizers[0].param_groups:
            group[name] = change(group[name])

    return plant


def scale_rate(factor):
    return set_option("lr", lambda rate: rate * factor)


def overflow_gradient(task):
    """Finite, but not its square."""
    parameter = task.net.get_parameter(task.net.middle)
    parameter.register_hook(lambda gradient: gradient * 1e30 if task.global_step == step else gradient)
    step = task.global_step


def remember_weights(step):
    return At(step, lambda task: setattr(task, "best", copy.deepcopy(task.net.state_dict())))


def restore_weights(task):
    task.net.load_state_dict(task.best)


def on_save(change):
    """From now on, `change(state_dict)` runs before each write."""
    return lambda task: setattr(task, "on_save_checkpoint", lambda saved: change(saved["state_dict"]))


def leave_ungathered(state):
    state.update({name: torch.empty(0) for name in state if name.startswith("net.body")})


def negate_variance(state):
    state["net.body.1.running_var"] = -state["net.body.1.running_var"]


def drop_head(state):
    del state["net.head.weight"], state["net.head.bias"]


def save_as_half(state):
    state.update({name: value.half() for name, value in state.items()})


def export_in_bfloat16(task):
    task.net.bfloat16().float()


def save_a_stale_copy(task):
    stale = copy.deepcopy(task.state_dict())
    on_save(lambda state: state.update(stale))(task)


def fill_disk(task):
    plugin = task.trainer.strategy.checkpoint_io
    write = plugin.save_checkpoint

    def write_half(checkpoint, path, **options):
        write(checkpoint, path, **options)
        with open(path, "r+b") as file:
            file.truncate(file.seek(0, 2) // 2)

    plugin.save_checkpoint = write_half


def replace_head(task):
    """After the optimizer was built."""
    task.net.head = copy.deepcopy(task.net.head)


def after(part, change):
    """Pass a module's output through `change`, as an edit to `forward` would."""
    return lambda task: task.net.get_submodule(part).register_forward_hook(lambda _, __, out: change(out))


def shrink_loss(task):
    loss = task.loss
    task.training_step = lambda batch: loss(*batch) * 1e-9


def clear_stem_gradients(task):
    for parameter in task.net.stem.parameters():
        parameter.register_hook(torch.zeros_like)


def forget_zero_grad(task):
    task.optimizer_zero_grad = lambda *_: None


def clear_optimizer(task):
    task.trainer.optimizers[0].state.clear()


def freeze_with_stale_gradients(task):
    task.net.stem.requires_grad_(False)
    task.on_validation_model_zero_grad = lambda: None
    task.optimizer_zero_grad = lambda _, __, optimizer: optimizer.zero_grad(set_to_none=False)


def skip_head_on_resume(task, path):
    task.strict_loading = False
    task.on_load_checkpoint = lambda saved: drop_head(saved["state_dict"])


def skip_optimizer_on_resume(task, path):
    task.on_load_checkpoint = lambda saved: saved["optimizer_states"][0]["state"].clear()


def break_validation(change):
    def plant(task):
        task.validation_step = lambda batch: Task.validation_step(task, change(*batch))

    return plant


def shuffle_labels(x, y):
    return x, y[torch.randperm(len(y))]


class Plateau(Task):
    """Monitors a metric that stops improving."""

    def validation_step(self, batch):
        self.log("score", float(max(0, 3 - self.current_epoch)), batch_size=1)

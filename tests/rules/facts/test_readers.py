"""The variants of a fact that need no training run."""

import collections
import copy
import pathlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ckptwatch.monitor.parts import ModelParts
from ckptwatch.monitor.request import LiveModel
from ckptwatch.monitor.setup import compat
from ckptwatch.monitor.setup.graph import LossGraph
from ckptwatch.monitor.setup.losses import miswirings
from ckptwatch.monitor.setup.reader import SetupReader
from ckptwatch.monitor.setup.saves import SavedContent, untied_pairs
from ckptwatch.schema.setup import Plan
from tests.versions.features import needs_graph_shapes, needs_restricted_load, needs_saved_tensors, require

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
TARGETS = torch.arange(6.0)


@pytest.mark.parametrize(
    ("criterion", "expected"),
    [
        (lambda out: functional.cross_entropy(out.softmax(0), LABELS), "softmax-twice"),
        (lambda out: functional.cross_entropy(out.softmax(1), torch.eye(3)[LABELS]), "softmax-twice"),
        (lambda out: functional.cross_entropy(out.softmax(1).double().view(6, 3), LABELS), "softmax-twice"),
        (lambda out: functional.cross_entropy(out.sigmoid(), LABELS), "sigmoid-before-softmax"),
        (lambda out: functional.nll_loss(out.softmax(1), LABELS), "nll-of-probabilities"),
        (lambda out: out.topk(1).values.softmax(-1).sum(), "softmax-of-one"),
        (lambda out: functional.l1_loss(out[:, :1], TARGETS), "broadcast"),
        (lambda out: functional.smooth_l1_loss(out[:, 0], TARGETS[:, None]), "broadcast"),
        (lambda out: ((TARGETS - out[:, :1]) ** 2).mean(), "broadcast"),
        (lambda out: functional.cross_entropy(out, LABELS, label_smoothing=0.1), None),
        (lambda out: functional.nll_loss((out.softmax(1) + 1e-8).log(), LABELS), None),
        (lambda out: functional.binary_cross_entropy(out.sigmoid(), torch.eye(3)[LABELS]), None),
        (lambda out: functional.mse_loss(out[:, 0], TARGETS), None),
        (lambda out: (out[:, :1] - TARGETS).abs().min(1).values.mean(), None),  # A Chamfer distance.
    ],
)
def test_patterns_in_a_loss(criterion, expected):
    if expected in ("softmax-of-one", "broadcast"):
        require("torch", "2.5", "Reading the shapes in an autograd graph")
    loss = criterion(nn.Linear(4, 3)(torch.randn(6, 4)))
    assert list(miswirings(LossGraph(loss), None)) == ([expected] if expected else [])


def miswirings_in(model, *losses, batch_size=None):
    """What the reader finds in a run with one step for each loss."""
    optimizers = [torch.optim.SGD(model.parameters())]
    live = LiveModel(model, optimizers, plan=Plan(None, None, None, batch_size))
    reader = SetupReader(live)
    for step, loss in enumerate(losses):
        reader.see_loss(loss)
        reader.before_step(optimizers, 0, step)
    return list(reader.read(live).miswirings)


@needs_graph_shapes
@pytest.mark.parametrize(("shapes", "expected"), [([(8, 8), (3, 8)], []), ([(3, 8)], ["across-batch"])])
def test_a_short_batch_of_sequences_as_long_as_a_full_one_is_no_swap_of_axes(shapes, expected):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    losses = [layer(torch.randn(*shape, 8)).sum() for shape in shapes]
    assert miswirings_in(layer, *losses, batch_size=8) == expected


@needs_saved_tensors
@pytest.mark.parametrize(("attends_to_itself", "expected"), [(False, []), (True, ["sees-next-token"])])
def test_attention_to_an_image_needs_no_causal_mask(attends_to_itself, expected):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    tokens = torch.randint(50, (4, 21))
    words = model[0](tokens[:, :-1])[:, None]
    if attends_to_itself:
        words = functional.scaled_dot_product_attention(words, words, words)
    patches = torch.randn(4, 1, 9, 8)
    logits = model[1](functional.scaled_dot_product_attention(words, patches, patches))
    loss = functional.cross_entropy(logits.view(-1, 50), tokens[:, 1:].flatten())
    assert miswirings_in(model, loss) == expected


def test_the_derivative_of_an_activation_is_not_bound_to_its_range():
    model = nn.Linear(1, 1)
    places = torch.randn(16, 1, requires_grad=True)
    (slopes,) = torch.autograd.grad(model(places.tanh()).sum(), places, create_graph=True)
    assert miswirings_in(model, functional.mse_loss(slopes, torch.full((16, 1), 5.0))) == []


def test_a_function_of_the_user_s_is_not_taken_for_torch_s_of_that_name():
    class Softmax(torch.autograd.Function):
        forward = staticmethod(lambda context, logits: logits.softmax(-1))

    model = nn.Linear(3, 3)
    assert miswirings_in(model, Softmax.apply(model(torch.ones(4, 3))).sum()) == []


def test_a_save_may_rename_cast_split_or_pickle_what_it_holds():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 6, bias=False))
    live = dict(model.named_parameters())
    state = copy.deepcopy(model.state_dict())
    head = state.pop("2.weight")
    assert SavedContent({"model": state}).lacks(live) == ["2.weight"]
    assert SavedContent({"model": state, "head": head.half()}).lacks(live) == []
    assert SavedContent({"model": state, "halves": head.chunk(2)}).lacks(live) == []
    assert SavedContent({"model": copy.deepcopy(model)}).lacks(live) == []
    # Either of two layers of one size may be the one that is saved under another name.
    assert (
        SavedContent({"last": state["1.weight"]}).lacks({"a": live["0.weight"], "b": live["1.weight"]}) == []
    )


@pytest.mark.parametrize(
    ("shows_shapes", "shows_tensors", "criterion", "expected"),
    [
        (False, False, functional.mse_loss, "shapes and axes, because"),
        (True, False, functional.binary_cross_entropy_with_logits, "check the range and the shift"),
        (True, False, functional.mse_loss, None),
        (True, True, functional.binary_cross_entropy_with_logits, None),
    ],
)
def test_an_older_torch_is_named_where_it_hides_something(
    monkeypatch, recwarn, shows_shapes, shows_tensors, criterion, expected
):
    monkeypatch.setattr(compat, "SHOWS_SHAPES", shows_shapes)
    monkeypatch.setattr(compat, "SHOWS_SAVED_TENSORS", shows_tensors)
    model = nn.Linear(2, 2)
    SetupReader(LiveModel(model, [])).see_loss(criterion(model(torch.ones(2)), torch.ones(2)))
    assert [expected in str(each.message) for each in recwarn] == ([True] if expected else [])


@needs_restricted_load
def test_what_counts_as_refused_is_what_torch_refuses(tmp_path):
    plain = [1j, b"x", {1}, torch.Size([1]), torch.float16, torch.device("cpu"), collections.Counter([1])]
    others = [
        np.float64(1),
        np.ones(2),
        pathlib.PurePosixPath("a"),
        collections.defaultdict(list),
        range(2),
        abs,
    ]
    for value in (*plain, *others):
        content = {"extra": [value]}
        torch.save(content, tmp_path / "save.pt")
        is_refused = bool(torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "save.pt"))
        assert bool(SavedContent(content).refused) == is_refused, value


def test_the_tie_of_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    assert untied_pairs(ModelParts(model)) == untied_pairs(ModelParts(model.model)) == []
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    assert untied_pairs(ModelParts(model)) == [("model.embed_tokens.weight", "lm_head.weight")]
    config.tie_word_embeddings = False
    assert untied_pairs(ModelParts(model)) == []

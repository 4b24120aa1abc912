import inspect

import pytest
import torch
from torch import nn

import ckptwatch

PEFT_METHODS = {
    "LoraConfig": {"r": 2, "lora_bias": True},
    "AdaLoraConfig": {"init_r": 2, "target_r": 1, "total_step": 10},
    "LoHaConfig": {"r": 2},
    "LoKrConfig": {"r": 1, "decompose_both": True},
    "VeraConfig": {"r": 2},
    "RandLoraConfig": {"r": 2},
    "DeloraConfig": {"r": 2},
    "HiraConfig": {"r": 2},
    "GraloraConfig": {"r": 4, "hybrid_r": 2},
    "OFTConfig": {"r": 0, "oft_block_size": 4},
    "IA3Config": {"feedforward_modules": []},
    "RoadConfig": {"group_size": 4},
    "FourierFTConfig": {"n_frequency": 8, "init_weights": True},
    "WaveFTConfig": {"n_frequency": 8},
    "C3AConfig": {"block_size": 4, "init_weights": True},
    "MissConfig": {"r": 2},
    "ShiraConfig": {"r": 2},
}


def found(source):
    return [(item.rule, item.severity) for item in ckptwatch.inspect(source).findings]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", PEFT_METHODS)
def test_a_peft_adapter_is_inert_exactly_while_it_changes_no_output(method):
    peft = pytest.importorskip("peft")
    known = inspect.signature(getattr(peft, method)).parameters if hasattr(peft, method) else {}
    if not PEFT_METHODS[method].keys() <= known.keys():
        pytest.skip(f"peft {peft.__version__} has no {method} with these options.")
    base = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    x = torch.randn(4, 16)
    before = base(x)
    model = peft.get_peft_model(
        base, getattr(peft, method)(target_modules=["0", "1"], **PEFT_METHODS[method])
    )
    torch.testing.assert_close(model(x), before)
    for state in (model.state_dict(), peft.get_peft_model_state_dict(model)):
        assert found(state) == [("adapter-inert", "warning")]

    model(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert not torch.equal(model(x), before)
    assert found(model.state_dict()) == []


@pytest.mark.parametrize(
    "factors",
    [
        ["lora_down.weight", "lora_mid.weight", "lora_up.weight"],
        ["lora.down.weight", "lora.up.weight"],
        ["lora_embedding_A", "lora_embedding_B"],
        ["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1"],
        ["lokr_w1", "lokr_w2_a", "lokr_w2_b"],
        ["oft_blocks"],
        ["diff"],
    ],
)
def test_any_one_zero_factor_makes_a_kohya_layer_inert(factors):
    layers = ["lora_te_blocks_0_attn_to_q", "lora_unet_blocks_0_attn_to_v"]
    trained = {f"{layer}.{factor}": torch.randn(4, 4) for layer in layers for factor in factors}
    trained |= {f"{layer}.alpha": torch.tensor(4.0) for layer in layers}
    result = ckptwatch.inspect(trained)
    assert (result.findings, result.kind.name) == ([], "LoRA")
    for factor in factors:
        zeros = {f"{layer}.{factor}": torch.zeros(4, 4) for layer in layers}
        assert found(trained | zeros) == [("adapter-inert", "warning")]
        zeros.popitem()
        assert found(trained | zeros) == [("adapter-inert", "note")]


def test_a_trained_bias_beside_a_zero_matrix_does_something():
    state = {"q.lora_A.weight": torch.randn(2, 4), "q.lora_B.weight": torch.zeros(4, 2)}
    assert found(state | {"q.lora_B.bias": torch.randn(4)}) == []


@pytest.mark.parametrize(("shape", "is_flagged"), [((0, 16), False), ((0,), True)])
def test_an_adapter_may_be_pruned_to_rank_zero_but_not_left_ungathered(shape, is_flagged):
    watcher = ckptwatch.Watcher()
    for step, factor in enumerate([torch.randn(2, 16), torch.empty(shape)], 1):
        report = watcher.observe({"fc.weight": torch.randn(16, 16), "fc.lora_A.default": factor}, step)
    assert any(finding.rule == "empty-tensor" for finding in report.findings) == is_flagged

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptwatch
from ckptwatch import CkptWatch
from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.history import open_history
from ckptwatch.scan.source import scan_source
from tests.training import At, fit, poison, rules_of, verdicts
from tests.versions.features import needs_fsdp2, sharded_case

pytestmark = pytest.mark.xdist_group("ranks")

HEALTHY = [[4, "ok"], [8, "ok"], [12, "ok"], [16, "ok"]]


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = torchrun("tests.integrations.lightning.ranks", folder)
    assert run.returncode == 0, run.stderr[-5000:]
    return folder


@pytest.fixture(scope="module")
def seen(root):
    first, second = (json.loads((root / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def test_ddp_has_one_history_and_one_set_of_events(root, seen):
    assert seen["ddp"]["verdicts"] == HEALTHY
    assert len(list(root.glob("ddp/**/runs/*"))) == len(list(root.glob("ddp/**/events.*"))) == 1
    assert not any(save.not_checked for save in ckptwatch.check(root / "ddp").saves)


@pytest.mark.parametrize("case", ["ddp-drift", "ddp-async-drift"])
def test_replicas_that_drift_are_named(root, seen, case):
    saves = ckptwatch.check(root / case).saves
    assert [rules_of(save) for save in saves[:2]] == [[], ["replica-drift"]]
    assert saves[1].findings[0].tensors == ["net.1.weight"]


def test_every_rank_stops_or_raises(seen):
    assert (seen["ddp-stop"]["step"], seen["ddp-raise"]["step"]) == (8, 8)
    assert ".kept" in seen["ddp-raise"]["error"] and "step 4" in seen["ddp-async-raise"]["error"]


@pytest.mark.parametrize("case", ["ddp-broken-0", sharded_case("fsdp-broken-1")])
def test_a_failure_on_one_rank_hangs_none(seen, case):
    assert seen[case]["verdicts"] == [[step, "unchecked"] for step, _ in HEALTHY]


@pytest.mark.parametrize("case", ["fsdp", "fsdp-full", "tensor-parallel"])
@needs_fsdp2
def test_merged_shards_match_a_single_process(root, seen, case):
    assert seen[case]["verdicts"] == HEALTHY
    history = open_history(root / case)
    merged, whole = (
        history.snapshot(history.branch[-1].id),
        scan_source(seen[case]["last_good"])[1],
    )
    assert merged.digests == whole.digests and merged.optimizer_state.keys() == merged.parameters.keys()
    for name, stats in whole.tensors.items():
        ours = merged.tensors[name]
        assert (ours.min, ours.max, ours.zeros, ours.quantiles) == (
            stats.min,
            stats.max,
            stats.zeros,
            stats.quantiles,
        )
        assert (ours.mean, ours.std) == pytest.approx((stats.mean, stats.std), rel=1e-9, abs=1e-15)
        assert ours.sketch == pytest.approx(stats.sketch, rel=1e-5, abs=1e-6)
    tensors = open_checkpoint(seen[case]["last_good"]).tensors
    exported = list(Path(history.root).glob("weights/step=16/*.npy"))
    assert len(exported) == 2 and all(
        np.array_equal(np.load(p), tensors[p.stem].to_numpy()) for p in exported
    )


def test_a_save_on_rank_0_alone_hangs_none_and_stops_all_at_the_next_joint_one(root, seen):
    case = seen["ddp-saved-by-0"]
    assert case["verdicts"] == [[4, "ok"], [6, "error"], [8, "error"]] and case["step"] == 8
    assert "took no part" in ckptwatch.check(root / "ddp-saved-by-0").saves[1].not_checked[0]


def test_a_gather_that_fails_on_rank_0_costs_only_what_the_others_know(root, seen):
    assert seen["ddp-broken-gather"]["verdicts"] == HEALTHY
    assert "replicas were not compared" in ckptwatch.check(root / "ddp-broken-gather").saves[0].not_checked[0]


@needs_fsdp2
def test_a_failed_gather_of_shards_leaves_only_rank_0_s_own_faults(seen):
    assert seen["fsdp-broken-gather"]["verdicts"] == [
        *([step, "unchecked"] for step in (4, 8, 12)),
        [16, "error"],
    ]


def test_a_callback_on_rank_0_alone_hangs_none(root, seen):
    assert seen["ddp-callback-on-0"]["step"] == 16
    run = ckptwatch.check(root / "ddp-callback-on-0")
    assert (run.first_bad_step, run.last_good.step) == (8, 4)


@needs_fsdp2
def test_a_callback_on_rank_0_alone_cannot_check_shards(root, seen):
    assert seen["fsdp-callback-on-0"]["step"] == 16
    assert ckptwatch.check(root / "fsdp-callback-on-0").verdict == "unchecked"


def test_a_plain_loop_under_ddp(root, seen):
    drifting, poisoned = seen["loop"]["ddp-drift"], seen["loop"]["ddp-nan"]
    assert drifting["rules"][:2] == [[], ["replica-drift"]]
    assert poisoned["step"] == 12 and poisoned["rules"][-1][0] == "non-finite"
    assert ckptwatch.inspect(poisoned["last_good"]).step == 8
    assert len(list(root.glob("loop/ddp-nan/history/runs/*"))) == 1


@needs_fsdp2
def test_a_plain_loop_with_sharded_weights(root, seen):
    case = seen["loop"]["fsdp-nan"]
    assert case["step"] == 12 and case["rules"][:2] == [[], []] and case["rules"][2][0] == "non-finite"
    kept = ckptwatch.inspect(case["last_good"])
    assert (kept.step, kept.verdict) == (8, "ok") and case["last_good"].endswith(".kept")
    (array,) = root.glob("loop/fsdp-nan/history/weights/step=8/*.npy")
    assert np.array_equal(np.load(array), open_checkpoint(case["last_good"]).tensors[array.stem].to_numpy())


def test_a_plain_loop_may_save_on_rank_0_alone(seen):
    assert seen["loop"]["ddp-saved-by-0"]["step"] == 16


def test_ranks_with_uneven_data_neither_hang_nor_stall(seen):
    assert seen["loop"]["uneven"] == {"saves": [[30, "ok"], [60, "ok"]], "has_stalled": False}


def test_replicas_are_repaired_unless_the_method_keeps_them_apart(seen):
    loop = seen["loop"]
    assert loop["teacher"] == loop["unshared"] == {"rules": ["replica-drift"], "actions": []}
    assert loop["skip"] == {"rules": [], "actions": ["recover"]}


@needs_fsdp2
def test_a_plain_loop_s_mishaps_on_rank_0_stall_no_other_rank(root, seen):
    assert seen["loop"]["mishaps"] == {"verdicts": ["ok", "ok"], "has_stalled": False}
    assert len(list(root.glob("loop/mishaps/nested/*.distcp"))) == 2


@needs_fsdp2
def test_activations_under_fsdp2(root, seen):
    (array,) = root.glob("fsdp/**/activations/step=16/*.npy")
    assert np.load(array).shape[-1] == 32


@pytest.mark.parametrize("case", ["fsdp-stop", "fsdp-overwrite", "fsdp-full-overwrite"])
@needs_fsdp2
def test_a_nan_in_rank_1_s_shard_stops_the_run_with_the_good_save_kept(root, seen, case):
    assert seen[case]["step"] == 12 and seen[case]["verdicts"] == [*HEALTHY[:2], [12, "error"]]
    assert ckptwatch.check(root / case).saves[-1].findings[0].tensors == ["net.0.weight"]
    kept = ckptwatch.inspect(seen[case]["last_good"])
    assert (kept.step, kept.verdict) == (8, "ok") and seen[case]["last_good"].endswith(".kept")


@needs_fsdp2
def test_a_sharded_run_resumes_from_the_kept_folder(root, seen):
    run = ckptwatch.check(root / "fsdp-resume")
    assert [[save.step, save.verdict] for save in run.branch] == HEALTHY
    assert not run.branch[2].not_checked


def test_after_ddp_spawn_the_parent_has_the_results(tmp_path):
    watch = CkptWatch({"on_error": "stop"})
    fit(tmp_path, At(4, poison), watch, strategy="ddp_spawn", devices=2)
    assert verdicts(watch) == [(2, "ok"), (4, "error")] and watch.last_good.step == 2


def test_torchrun_splits_one_checkpoint(tmp_path, cli):
    torch.manual_seed(0)
    tensors = {"small": torch.randn(5), "huge": torch.randn(3001, 1000), "empty": torch.zeros(0, 2)}
    tensors["huge"][-1, -1] = float("nan")
    save_file(tensors, tmp_path / "model.safetensors")
    split = json.loads(torchrun("ckptwatch", "inspect", tmp_path / "model.safetensors", "--json").stdout)
    alone = cli("inspect", tmp_path / "model.safetensors", "--json").json
    assert split["findings"] == alone["findings"] != []
    for ours, theirs in zip(split["tensors"], alone["tensors"], strict=True):
        assert ours == {
            key: pytest.approx(v, rel=1e-9) if isinstance(v, float) else v for key, v in theirs.items()
        }

from pathlib import Path

import pytest
import safetensors.torch
import torch

from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.util.errors import CheckpointError, DamagedCheckpointError, FileChangedError
from tests.checkpoint.support import assert_holds

WRITERS = [torch.save, safetensors.torch.save_file]
STATE = {"large": torch.arange(3 << 20, dtype=torch.float32), "small": torch.ones(3)}


@pytest.fixture
def upload(s3, tmp_path):
    def write(state, writer=torch.save):
        writer(state, tmp_path / "a [1].ckpt")
        return s3.upload(tmp_path / "a [1].ckpt")

    return write


def means(checkpoint):
    return [stats.mean for stats in scan([Item(*pair) for pair in checkpoint.tensors.items()])]


@pytest.mark.parametrize("writer", WRITERS)
def test_opening_fetches_headers_and_a_scan_each_byte_once(s3, upload, writer):
    checkpoint = open_checkpoint(upload(STATE, writer))
    assert sum(request.sent for request in s3.requests) < 50_000
    assert means(checkpoint) == means(open_checkpoint(STATE))
    assert checkpoint.verify() == []
    assert all(request.range for request in s3.requests if request.method == "GET")
    assert sum(request.sent for request in s3.requests) < STATE["large"].nbytes + 100_000


@pytest.mark.parametrize("writer", WRITERS)
def test_small_tensors_share_requests(s3, upload, writer):
    state = {f"w{index:04}": torch.randn(64) for index in range(2000)}
    checkpoint = open_checkpoint(upload(state, writer))
    assert means(checkpoint) == means(open_checkpoint(state))
    assert checkpoint.verify() == []
    assert len(s3.requests) < 40


def test_folders(s3, tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {f"w{index}": torch.randn(4, 5) for index in range(30)}
    dcp.save(state, checkpoint_id=tmp_path / "save")
    assert_holds(open_checkpoint(s3.upload(tmp_path / "save")), state)
    assert len(s3.requests) < 30
    zero = Path(__file__).parent / "data" / "zero3"
    assert means(open_checkpoint(s3.upload(zero))) == means(open_checkpoint(zero))


def refuse_the_middle(s3, times, status=409):
    """409 is a status that the client itself does not retry."""
    refused = []

    def refuse(request):
        if request.range and 4e6 < int(request.range[6:].partition("-")[0]) < 5e6 and len(refused) < times:
            refused.append(request)
            return status

    s3.refuse = refuse
    return refused


def test_a_failed_request_in_a_scan_is_retried(s3, upload):
    checkpoint, refused = open_checkpoint(upload(STATE)), refuse_the_middle(s3, 2)
    assert means(checkpoint) == means(open_checkpoint(STATE))
    assert len(refused) == 2 and checkpoint.verify() == []


def test_a_request_without_permission_is_not_retried(s3, upload):
    checkpoint = open_checkpoint(upload(STATE))
    refused = refuse_the_middle(s3, 99, status=403)
    with pytest.raises(CheckpointError, match="permissions"):
        means(checkpoint)
    assert len(refused) == 1


def test_a_lasting_failure_is_not_called_damage(s3, upload):
    checkpoint = open_checkpoint(url := upload(STATE))
    refuse_the_middle(s3, 99)
    with pytest.raises(CheckpointError, match="after 4 attempts") as scanning:
        means(checkpoint)
    s3.refuse = lambda request: 403
    with pytest.raises(CheckpointError, match="Cannot read") as verifying:
        checkpoint.verify(["small"])
    with pytest.raises(CheckpointError, match="Cannot read") as opening:
        open_checkpoint(url)
    assert not any(
        isinstance(raised.value, DamagedCheckpointError) for raised in (scanning, verifying, opening)
    )


def test_an_object_that_is_replaced_is_not_called_corrupt(upload):
    checkpoint = open_checkpoint(upload(STATE))
    upload({name: value + 1 for name, value in STATE.items()})
    with pytest.raises(FileChangedError):
        checkpoint.verify()

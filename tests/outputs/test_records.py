"""Events are framed as TensorBoard frames them."""

import io
import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from ckptwatch.outputs.tensorboard import records
from tests.training import scalars


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 1000, 70_000])
def test_the_bytes_are_those_of_tensorboard(length):
    data = random.Random(length).randbytes(length)
    RecordWriter(theirs := io.BytesIO()).write(data)
    records.QuickRecordWriter(ours := io.BytesIO()).write(data)
    assert ours.getvalue() == theirs.getvalue()


def test_a_user_s_writer_goes_on_working_and_no_longer_checksums_in_python(tmp_path, monkeypatch):
    writer = SummaryWriter(tmp_path)
    for step in (1, 2):  # A writer that has been closed opens another file.
        writer.add_scalar("before", 1.0, step)
        writer.flush()
        event = Event(step=step)
        event.summary.value.add(tag="ours", simple_value=2.0)
        with monkeypatch.context() as patch:
            patch.setattr(RecordWriter, "write", None)
            records.add_event(writer, event)
            writer.add_scalar("after", 3.0, step)
            writer.close()
    assert scalars(tmp_path) == {"before": {1: 1, 2: 1}, "ours": {1: 2, 2: 2}, "after": {1: 3, 2: 3}}

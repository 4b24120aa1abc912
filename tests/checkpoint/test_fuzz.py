import collections

from benchmarks import fuzz


def test_mutated_files_open_or_are_refused(tmp_path):
    fuzz.write_originals(tmp_path)
    assert {fuzz.read_everything(path) for path in tmp_path.iterdir()} == {"opened"}
    outcomes = collections.Counter(fuzz.run_case(tmp_path, number) for number in range(400))
    assert min(outcomes[name] for name in ("opened", "damage reported", "DamagedCheckpointError")) > 10

"""Train every case, and count the faults caught and the false alarms.

    python -m benchmarks.detection [--seeds 201 202] [--only WORD] [--no-pretrained] [--keep FOLDER]

Runs that the `--keep` folder already holds are judged again, not retrained. The exit status is 1 if a healthy
run gets a warning, or if fewer than nine faults in ten are caught.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch

import ckptwatch
from benchmarks.detection import scoring
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.healthy import HEALTHY
from benchmarks.detection.pretrained import DistilBERT, LoRA
from benchmarks.detection.running import train


def score(case, seed, root, tally):
    name = re.sub(r"\W+", "-", case.name)
    folder = root / f"{name}-{seed}"
    if not (folder / "alarms.json").exists():
        train(case, seed, folder)
    reports = ckptwatch.check(folder / "history", policy="default").saves
    wrong, kind = scoring.problems(case, reports), "faulty" if case.fault else "healthy"
    tally[kind] += 1
    tally[kind, "ckptwatch"] += not wrong.keys() & {"missed", "false alarm", "tensors"}
    tally[kind, "flawless"] += not wrong
    for baseline, alarms in json.loads((folder / "alarms.json").read_text()).items():
        tally[kind, baseline] += scoring.baseline_is_right(case, [r.step for r in reports], alarms)
    verdict = "; ".join(f"{key.upper()}: {text}" for key, text in wrong.items()) or "right"
    print(f"{kind:8}{case.name} (seed {seed}): {verdict}", flush=True)


def summarize(tally):
    faulty, healthy = tally["faulty"], tally["healthy"]
    print("\n| | Faults caught | Healthy runs flagged |\n|---|---|---|")
    for name in ("ckptwatch", "SpikeDetection", "isfinite"):
        flagged = healthy - tally["healthy", name]
        print(f"| {name} | {tally['faulty', name]} of {faulty} | {flagged} of {healthy} |")
    print(f"\nWith the right cause and severity too, and no second finding: {tally['faulty', 'flawless']}.")
    return tally["faulty", "ckptwatch"] >= 0.9 * faulty and tally["healthy", "ckptwatch"] == healthy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202])
    parser.add_argument("--only", default="", help="run the cases whose name has this word")
    parser.add_argument(
        "--no-pretrained", action="store_true", help="leave out DistilBERT, a 270 MB download"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the histories")
    options, tally = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for case in (*HEALTHY, *FAULTS):
            # The pretrained model takes longer than all the others together, so it gets one seed.
            count = int(not options.no_pretrained) if case.model in (DistilBERT, LoRA) else None
            for seed in options.seeds[:count] if options.only in case.name else ():
                score(case, seed, options.keep or Path(scratch), tally)
    return 0 if summarize(tally) else 1


if __name__ == "__main__":
    sys.exit(main())

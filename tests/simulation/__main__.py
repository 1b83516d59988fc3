"""Runs the simulator for as long as asked, or replays one seed."""

import argparse
import itertools
import logging
import sys
import time
import traceback
from collections import Counter

from tests.simulation.checks import WORLDS, simulate
from tests.simulation.faults import CHECKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--requests", type=int, help="stop after this many, however long it takes")
parser.add_argument("--first-seed", type=int, default=1000)
parser.add_argument("--seed", type=int, help="run only this one")
parser.add_argument("--mode", choices=["guarded", "broken", *CHECKS], help="default: guarded and broken in turn")
parser.add_argument("--task", choices=WORLDS, help="the kind of model. Default: `embed` for one seed in five")
options = parser.parse_args()
logging.disable()

totals = {mode: Counter() for mode in ([options.mode] if options.mode else ["guarded", "broken"])}
deadline = time.monotonic() + options.seconds
for seed in itertools.count(options.first_seed) if options.seed is None else [options.seed]:
    for mode, total in totals.items():
        try:
            total += simulate(seed, mode, options.task or ("embed" if seed % 5 == seed // 5 % 5 else "generate"))
        except Exception:
            traceback.print_exc()
            total["FAILED seeds"] += 1
    done = sum(total["requests"] for total in totals.values())
    if done >= options.requests if options.requests else time.monotonic() > deadline:
        break

for mode, total in totals.items():
    print(mode)
    for name, count in sorted(total.items()):
        print(f"  {count:>10,}  {name}")
sys.exit(any(total["FAILED seeds"] for total in totals.values()))

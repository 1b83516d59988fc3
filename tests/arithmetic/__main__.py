"""Adds a golden vector, if every instruction set and the plain implementation agree on it. It never changes one."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.arithmetic import golden
from tests.arithmetic.models import MODELS
from tests.support.models import NATIVE_NAMES, kernels_named


def add(vector):
    if vector in golden.read():
        sys.exit(f"{vector} is already a vector, and a vector never changes.")
    with tempfile.TemporaryDirectory() as folder:
        files = vector.files(Path(folder))
        plain = vector.by_plain_implementation(files)
        for name in NATIVE_NAMES:
            digests = vector.by_engine(files, kernels_named(name))
            if differing := [part for part in plain if digests[part] != plain[part]]:
                sys.exit(
                    f"{name} and the plain implementation differ in the {' and the '.join(differing)} of {vector}."
                )
    model, dtype, quantize, length = vector
    with golden.FILE.open("a") as file:
        print(f"{model:22} {dtype:8} {quantize or '-':8} {length:6}", *digests.values(), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*MODELS, *golden.PUBLISHED])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--length", type=int, default=24, help="in tokens")
    add(golden.Vector(**vars(parser.parse_args())))

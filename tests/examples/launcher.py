"""Run each script that is named as `python SCRIPT` would, on a loopback Ray and with rltutor out of reach.

Prints each one's exit status.
"""

import sys
from pathlib import Path
from types import ModuleType

import ray

import rltutor


def refuse(*arguments, **options):
    raise AssertionError("The script starts a Ray of its own, though one is running.")


rltutor.start(repairs=False)
ray.init = ray._private.worker.init = refuse
for name in [name for name in sys.modules if name.split(".")[0] == "rltutor"]:
    sys.modules[name] = None  # Importing it raises ImportError.

for path in sys.argv[1:]:
    sys.argv, script = [path], ModuleType("__main__")
    sys.modules["__main__"], script.__file__ = script, path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(script))
    except SystemExit as stop:
        print(f"Exit status: {stop.code or 0}")
    else:
        print("Exit status: 0")

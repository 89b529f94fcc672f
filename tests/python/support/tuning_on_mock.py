"""A life of tuning records on the mock driver, in a process of its own. It prints what it saw as JSON."""

import contextlib
import io
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith import _cli
from gemmsmith._cli.buffers import download, upload

LIMITS = {"allow": "thin-16x32-w2", "progress": False, "seconds": 100}


def call(m=8, n=64, **options):
    """The configs that a call runs, once it has run. Since no kernel does, its output must be as it was."""
    a, b, out = (upload(np.ones(shape, np.float16), 0) for shape in [(m, 512), (n, 512), (m, n)])
    gs.matmul(a, b.transposed(), out=out, **options)
    assert (download(out) == 1).all()
    return [step.config for step in gs.explain(a, b.transposed(), out=out, **options).steps]


def records():
    return sorted(Path(os.environ["GEMMSMITH_TUNING_DIR"]).glob("*/*"))


def tuned(*calls, **options):
    with gs.tuning(**(LIMITS | options)) as results:
        for each in calls or [{}]:
            call(**each)
    return [result._asdict() for result in results]


seen = {"untuned": call()}
with gs.tuning(**LIMITS) as results:
    with mock.patch.dict(os.environ, MOCK_CAPTURING="1"):
        seen["captured"] = [call(), len(records())]
    seen["after capture"] = call()
seen["results"] = [result._asdict() for result in results]
(record,) = records()
text = seen["text"] = record.read_text()
seen["off"] = [call(), call(m=7), call(m=9), call(config=seen["untuned"][0])]
seen["again"] = tuned()
seen["exempt"] = tuned({"n": 128, "config": seen["untuned"][0]})

seen["passed over"] = []
for spoiled in [
    text.replace("record 1", "record 2"),
    text[:-60],
    text.replace("thin-16x32-w2", "hopper-coop-128x128-c1x1"),
]:
    record.write_text(spoiled)
    seen["passed over"].append(call())
seen["beside"] = [len(tuned()), len(records()), record.read_text() == spoiled]
with mock.patch.dict(os.environ, MOCK_FACTOR="1.05"):
    seen["retuned"] = [len(tuned({}, {}, retune=True)), call(), len(tuned())]
seen["nothing allowed"] = tuned({"n": 128}, allow="hopper-*")
with mock.patch.dict(os.environ, GEMMSMITH_TUNING_DIR=str(record)):
    seen["unwritable"] = [tuned(), call()]
seen["split"] = tuned({"m": 32}, allow="portable-16x64-w1x4-split4")

command = "tune -m 8 -n 64 -k 512 --dtype float16 --allow thin-16x32-w2 --seconds 100"
with contextlib.redirect_stdout(io.StringIO()) as printed:
    status = _cli.main([*command.split(), "--epilogue", "s * acc + c", "--input", "s=0.5", "--input", "c=[m,n]"])
seen["command"] = [status, printed.getvalue()]
print(json.dumps(seen))

"""lleaves, in its own environment: FOLDER prints its scores, and FOLDER BATCH SECONDS its microseconds a call."""

import json
import sys
from pathlib import Path

import lleaves
import numpy as np

from benchmarks.clock import batches, us_a_call

folder = Path(sys.argv[1])
model, rows = lleaves.Model(str(folder / "model.txt")), np.load(folder / "rows.npy")
model.compile(cache=str(folder / "lleaves.o"))
if len(sys.argv) == 2:
    print(json.dumps(model.predict(rows, n_jobs=1).tolist()))
else:
    call = lambda batch: model.predict(batch, n_jobs=1), batches(rows, int(sys.argv[2]))
    print(us_a_call({"lleaves": call}, float(sys.argv[3]))["lleaves"])

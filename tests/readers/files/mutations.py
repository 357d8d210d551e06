"""Damage model files at random and export them. Each must export with parity, or be refused with a message.

python -m tests.readers.files.mutations 3000 [FIRST_SEED]
"""

import io
import pickle
import random
import re
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from functools import cache, partial
from pathlib import Path

import joblib
import skops.io

from tests.readers.files import zoo
from treelr_export import TreeLRError, to_onnx
from treelr_export.errors import ParityError
from treelr_export.readers.files.models import load_models
from treelr_export.readers.files.sandbox import ChildFailedError, run_isolated

CPU_SECONDS, MEMORY_BYTES = 30, 2 << 30


@cache
def originals():
    models = {name: model for name, (model, _) in zoo.estimators().items()}
    joblib.dump(zoo.stack(zoo.forest()), dumped := io.BytesIO())
    with tempfile.TemporaryDirectory() as folder:
        models["catboost"].save_model(f"{folder}/model")
        cbm = Path(folder, "model").read_bytes()
    pickled = ("boosting", "histogram", "columns", "isotonic", "xgboost", "lightgbm", "catboost")
    return {f"{name} pickle": pickle.dumps(models[name]) for name in pickled} | {
        "stack joblib": dumped.getvalue(),
        "stack skops": skops.io.dumps(zoo.stack(zoo.forest())),
        "lightgbm text": models["lightgbm"].booster_.model_to_string().encode(),
        "xgboost json": bytes(models["xgboost"].get_booster().save_raw("json")),
        "xgboost ubj": bytes(models["xgboost"].get_booster().save_raw("ubj")),
        "catboost cbm": cbm,
    }


def mutate(data, rng):
    if data.startswith(b"PK") and rng.random() < 0.8:  # past the zip's checksums
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
            victim = rng.choice(["schema.json", rng.choice(old.namelist())])
            for name in old.namelist():
                new.writestr(name, mutate(old.read(name), rng) if name == victim else old.read(name))
        return out.getvalue()
    at, numbers = rng.randrange(len(data)), list(re.finditer(rb"-?\d+", data))
    match rng.choice(["bit", "bit", "byte", "word", "digit", "number", "truncate", "drop", "repeat"]):
        case "byte":
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
        case "word":
            return data[:at] + rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)]) + data[at + 4 :]
        case "digit" if numbers:
            at = rng.choice(numbers).start()
            return data[:at] + rng.choice(b"-0123456789").to_bytes() + data[at + 1 :]
        case "number" if numbers:
            start, end = rng.choice(numbers).span()
            return data[:start] + rng.choice([b"0", b"-1", b"99", b"2147483647", b"1e999"]) + data[end:]
        case "truncate":
            return data[:at]
        case "drop":
            return data[:at] + data[at + rng.randrange(1, 64) :]
        case "repeat":
            return data[: at + rng.randrange(1, 64)] + data[at:]
    return data[:at] + (data[at] ^ 1 << rng.randrange(8)).to_bytes() + data[at + 1 :]


def _export(path):
    """Reports its outcome as a TreeLRError, which is what crosses from the child."""
    outcome = "refused on loading"
    try:
        model = load_models(path)
        outcome = "refused on reading"
        with warnings.catch_warnings(action="ignore"):
            to_onnx(model)
        outcome = "exported"
    except ParityError:
        outcome = "failed parity"
    except TreeLRError:
        pass
    except Exception:
        outcome = f"FAULT: {traceback.format_exc(limit=-4)}"
    raise TreeLRError(outcome)


def outcome(seed, folder):
    """(the file that this seed damages, what became of it)"""
    name, data = list(originals().items())[seed % len(originals())]
    (path := Path(folder, "model")).write_bytes(mutate(data, random.Random(seed)))
    try:
        run_isolated(partial(_export, path), cpu_seconds=CPU_SECONDS, memory_bytes=MEMORY_BYTES)
    except TreeLRError as reported:
        return name, str(reported)
    except ChildFailedError as error:
        return name, f"FAULT: {error}"


def main(count=130, first=0):
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for data in originals().values():  # also does the imports once, ahead of every child
            Path(folder, "whole").write_bytes(data)
            to_onnx(load_models(Path(folder, "whole")))
        for seed in range(first, first + count):
            name, result = outcome(seed, folder)
            counts[result.partition(":")[0]] += 1
            if result.startswith("FAULT"):
                print(f"seed {seed}, {name}: {result}", flush=True)
    print(dict(counts))
    return counts["FAULT"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

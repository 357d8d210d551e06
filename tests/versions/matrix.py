"""Train with many releases and export with three: `python -m tests.versions.matrix [SEED [N_CASES]]`.

It needs Python 3.12, on which all of them run. Each release is a folder that goes before this environment's packages.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent
FOLDER = Path(sys.prefix) / "releases"
NUMPY_1 = (
    "numpy==1.26.4 scipy==1.13.1 pandas==2.2.3 pyarrow==17.0.0 pytz==2025.2"  # what the older releases were made for
)

# xgboost-cpu is xgboost without the code for GPUs. Before 2.1, XGBoost does not work in the Pipeline of 1.6.
TRAINERS = [
    f"xgboost==1.7.6 lightgbm==3.3.5 scikit-learn==1.5.2 {NUMPY_1}",
    f"xgboost==2.0.3 lightgbm==4.0.0 scikit-learn==1.5.2 {NUMPY_1}",
    f"xgboost-cpu==2.1.4 lightgbm==4.1.0 scikit-learn==1.6.1 {NUMPY_1}",
    f"xgboost-cpu==3.0.5 lightgbm==4.2.0 scikit-learn==1.7.2 {NUMPY_1}",
    f"xgboost-cpu==3.1.3 lightgbm==4.3.0 scikit-learn==1.7.2 {NUMPY_1}",
    f"xgboost-cpu==3.2.0 lightgbm==4.4.0 scikit-learn==1.7.2 {NUMPY_1}",
    "xgboost-cpu==3.3.0 lightgbm==4.5.0 scikit-learn==1.7.2",
    "xgboost-cpu==3.4.1 lightgbm==4.6.0 scikit-learn==1.8.0",
    "xgboost-cpu==3.2.0 lightgbm==4.7.0 scikit-learn==1.9.1",
    "",  # the newest of each
]
EXPORTERS = [
    "xgboost-cpu==3.0.5 lightgbm==4.5.0 scikit-learn==1.6.1",
    "xgboost-cpu==3.2.0 lightgbm==4.7.0 scikit-learn==1.9.1",
    "",
]


def installed(requirement):
    folder = FOLDER / requirement.replace("==", "-")
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        install = [os.environ.get("UV", "uv"), "pip", "install", "-q", "--python", sys.executable, "--no-deps"]
        subprocess.run([*install, "--only-binary", ":all:", "--target", draft, requirement], check=True)
        draft.rename(folder)
    return str(folder)


def run_with(requirements, *arguments):
    """Whether Python succeeds with these releases."""
    path = os.pathsep.join(map(installed, requirements.split()))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=HERE.parents[1]).returncode == 0


def main(seed=0, n_cases=25):
    with TemporaryDirectory() as cases:
        for index, requirements in enumerate(TRAINERS):
            folder = Path(cases, "+".join(requirements.split()[:3]) or "newest")
            if not run_with(requirements, HERE / "trainer.py", folder, seed + index * n_cases, n_cases):
                return f"Training failed with {folder.name}."
        passed = [run_with(requirements, "-m", "tests.versions.checking", cases) for requirements in EXPORTERS]
    return None if all(passed) else "Some cases failed."


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

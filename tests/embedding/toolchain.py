"""Fetch the runtimes into a cache, and build the examples against them."""

import asyncio
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import platformdirs

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
CACHE = Path(os.environ.get("TREELR_CACHE") or platformdirs.user_cache_path("treelr-export")) / "embedding"
HEADERS = ("onnxruntime-cpp ==1.20.1 *_cpu", "nlohmann_json >=3.11,<4")  # later runtimes serve these headers' API too
JAVA = ("java", "-Xms64m", "-Xmx64m", "-XX:+AlwaysPreTouch", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")


@dataclass(frozen=True)
class Programs:
    example: tuple  # the start of each command line
    driver: tuple


def run(*command, status=0, timeout=600, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", timeout=timeout, **options)
    assert done.returncode == status, f"{command} gave {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done


def events(output):
    """Each line `event key=value ...` as a dictionary."""
    lines = [line.split() for line in output.splitlines()]
    return [{"event": event, **dict(pair.split("=") for pair in pairs)} for event, *pairs in lines]


def cached(name, fetch):
    """The folder that `fetch` fills, which appears whole or not at all."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as draft:
            fetch(Path(draft) / name)
            if not (CACHE / name).exists():
                (Path(draft) / name).rename(CACHE / name)
    return CACHE / name


def wheels(name, *arguments):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--only-binary=:all:", "--target"]
    return cached(name, lambda folder: run(*install, folder, *arguments))


def headers():
    """From conda-forge, by the library that conda's own clients are built on."""

    async def fetch(folder):
        import rattler

        downloads = folder.parent / "downloads"
        gateway, records = rattler.Gateway(cache_dir=downloads), []
        for spec in HEADERS:
            matches = await gateway.query(["conda-forge"], ["linux-64"], [spec], recursive=False)
            records.append(max((record for some in matches for record in some), key=lambda record: record.version))
        await rattler.install(records, folder, cache_dir=downloads, show_progress=False)

    return cached("headers-1", lambda folder: asyncio.run(fetch(folder)))


def build_cpp(folder, *, arm=False):
    """Against the library in onnxruntime's wheel: the installed one, or the one for aarch64."""
    package = Path(onnxruntime.__file__).parent
    settings = ["-DCMAKE_BUILD_TYPE=Release"]
    if arm:
        platform_options = "--platform", "manylinux_2_28_aarch64", "--python-version", "3.11"
        package = wheels("onnxruntime-1.22.0-aarch64", "onnxruntime==1.22.0", *platform_options) / "onnxruntime"
        settings = [
            "-DCMAKE_BUILD_TYPE=None",
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        ]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libonnxruntime.so.1"  # the name that the loader will ask for
    library.symlink_to(next((package / "capi").glob("libonnxruntime.so*")))
    settings += [f"-DCMAKE_PREFIX_PATH={headers()}", f"-DONNXRUNTIME_LIBRARY={library}"]
    run("cmake", "-S", HERE, "-B", folder, *settings)
    run("cmake", "--build", folder, "--parallel", 2, *(["--target", "driver"] if arm else []))
    return Programs((folder / "example" / "score",), (folder / "driver",))


def build_java(folder, *, java=JAVA):
    shutil.copytree(EXAMPLES / "java", folder, ignore=shutil.ignore_patterns("target"))
    run("mvn", "--batch-mode", "--quiet", "package", cwd=folder)
    jar = folder / "target" / "score.jar"
    run("javac", "-cp", jar, "-d", folder / "driver", HERE / "Driver.java")
    return Programs((*java, "-jar", jar), (*java, "-cp", f"{jar}{os.pathsep}{folder / 'driver'}", "Driver"))


def write_rows(path, columns):
    """`columns` maps each name to its values."""

    def spelled(cell):
        return cell if isinstance(cell, str) else "" if cell != cell else repr(float(cell))

    lines = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join("\t".join(map(spelled, line)) + "\n" for line in lines), encoding="utf-8")

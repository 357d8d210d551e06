"""Install conda-forge's Python in a folder, for any system: `fetch_python.py FOLDER PLATFORM VERSION`."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler


async def fetch(folder: Path, platform: str, version: str) -> None:
    specs = [
        f"python {version}.*",
        f"python_abi * *_cp{version.replace('.', '')}",
        "pip",
    ]  # not the free-threaded build
    virtual = [] if platform.startswith("win") else rattler.VirtualPackage.detect()
    with TemporaryDirectory() as downloads:
        gateway = rattler.Gateway(cache_dir=Path(downloads))
        records = await rattler.solve(["conda-forge"], specs, gateway, [platform, "noarch"], virtual_packages=virtual)
        await rattler.install(
            records, folder, cache_dir=Path(downloads), platform=rattler.Platform(platform), show_progress=False
        )


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2], sys.argv[3]))

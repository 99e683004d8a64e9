"""Install QGIS from conda-forge into a directory, without a conda client.

Usage: install_qgis.py VERSION DIRECTORY
"""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_qgis(version: str, directory: Path) -> None:
    # QGIS links libopenblas without declaring it.
    specs = [f"qgis {version}.*", "libopenblas", "pip"]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, directory, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install_qgis(sys.argv[1], Path(sys.argv[2]).resolve()))

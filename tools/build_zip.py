"""Build the plugin archive that QGIS installs.

Usage: build_zip.py FILE.zip
"""

import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INCLUDE_PATTERNS = (
    ".bandit",
    "LICENSE",
    "README.md",
    "__init__.py",
    "metadata.txt",
    "pyproject.toml",  # setup reads the engine's dependencies from this and requirements.txt
    "requirements.txt",
    "docs/**/*",  # for the dialogs' Help button
    "algorithms/**/*.py",
    "siupan_core/**/*",
    "siupan_plugin/**/*.py",
    "resources/**/*",
    "weights/*",
)


def build_zip(zip_path: Path) -> None:
    zip_path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(path for pattern in INCLUDE_PATTERNS for path in ROOT.glob(pattern)):
            relative_path = path.relative_to(ROOT)
            is_generated = "__pycache__" in relative_path.parts or path.name.endswith(".aux.xml")
            if path.is_file() and not is_generated:
                archive.write(path, Path("siupan", relative_path))


if __name__ == "__main__":
    build_zip(Path(sys.argv[1]))

"""The manual's examples run, and its links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from scenes import read_raster

from siupan_core.cli import siupan

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "weights" / "README.md"])


def read_code_blocks(page_name, language):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def read_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def sample_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "resources" / "sample", tmp_path / "sample"))


def test_command_examples_run(sample_directory):
    for line in "".join(read_code_blocks("commands.md", "sh")).splitlines():
        result = CliRunner().invoke(siupan, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert (read_raster("rgb.tif") == read_raster("fused.tif")[[2, 1, 0]]).all()


def test_python_examples_run(sample_directory):
    namespace = {}
    for code in read_code_blocks("api.md", "python"):
        exec(code, namespace)
    expected_means = read_raster("fused.tif").mean((1, 2))
    assert namespace["fused"].mean((1, 2)) == pytest.approx(expected_means, rel=1e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"

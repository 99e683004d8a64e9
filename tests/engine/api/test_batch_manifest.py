"""Parsing a batch's CSV list, and detecting path conflicts between its rows."""

from pathlib import Path

import pytest

from siupan_core import SiupanError
from siupan_core.api.batch import manifest
from siupan_core.api.batch.manifest import Row, read_pair_list, reject_path_conflicts


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(text):
        (tmp_path / "pairs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return list(reject_path_conflicts(read_pair_list(tmp_path / "pairs.csv")))

    return read_rows


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("pan,ms,output\né p.tif,a.tif;b.tif,o.tif", 2),
        ('\ufeffPAN;MS;Output\r\né p.tif;"a.tif; b.tif";o.tif\r\n;;\r\n', 2),
        ("pan\tms\toutput\r\né p.tif\ta.tif;b.tif\to.tif\r\n".encode("utf-16"), 2),
        ("pan\tms\toutput\ré p.tif\ta.tif;b.tif\to.tif\r", 2),
        ('Scenes, May,,\n,,\n"pan", "ms", "output"\n\n é p.tif , "a.tif\nb.tif", o.tif\n', 5),
        ("sep=;\noutput;MS 1;MS 2;ms3;notes;pan;\no.tif;a.tif;b.tif;;cloudy, dark;é p.tif;\n", 3),
    ],
)
def test_read_pair_list_accepts_spreadsheet_dialects(read_rows, tmp_path, text, line):
    ms = str(tmp_path / "a.tif"), str(tmp_path / "b.tif")
    assert read_rows(text) == [Row(line, str(tmp_path / "é p.tif"), ms, tmp_path / "o.tif")]


def test_read_pair_list_resolves_paths_relative_to_list(tmp_path, monkeypatch):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/pairs.csv").write_text(f"pan,ms,output\nMTL.txt,,{tmp_path / 'o.tif'}")
    monkeypatch.chdir(tmp_path)
    expected = Row(2, str(tmp_path / "lists/MTL.txt"), (), tmp_path / "o.tif")
    assert read_pair_list(Path("lists/pairs.csv")) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("p.tif,m.tif,o.tif", "no header"),
        ("pan,ms,output\n,,\n", "lists no pairs"),
        ("pan,ms,output\né.tif,m.tif,o.tif".encode("cp1252"), "save it as CSV UTF-8"),
        ('pan,ms,output\np,m,o\n"p,m,o2\np,m,o3\n', "Line 3 .* not valid CSV"),
    ],
)
def test_read_pair_list_rejects_invalid_list(read_rows, text, message):
    with pytest.raises(SiupanError, match=message):
        read_rows(text)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_FILE_COUNT", "2 rows"), ("MAX_METADATA_BYTES", "over")]
)
def test_read_pair_list_enforces_size_limits(read_rows, monkeypatch, limit, message):
    monkeypatch.setattr(manifest, limit, 1)
    with pytest.raises(SiupanError, match=message):
        read_rows("pan,ms,output\np,m,o1\np,m,o2")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p2,m2,", "needs one pan and one output"),
        ("p2,m2", "needs one pan and one output"),
        ("p2,band1,band2,o2", "under no heading"),
        ("p2,m2,o\0", "invalid in a file name"),
        ("p2,m2,p2", "an input on line 3"),
        ("p2,m2,sub/../m3", "an input on line 4"),
        ("p2,m2,O1", "the output of line 2"),
    ],
)
def test_read_pair_list_fails_only_invalid_row(read_rows, row, message):
    first, invalid, last = read_rows(f"pan,ms,output\np1,m1,o1\n{row}\np3,m3,o3")
    assert (type(first), type(last)) == (Row, Row)
    assert (invalid.line, invalid.status) == (3, "failed")
    assert message in invalid.error


def test_reject_path_conflicts_follows_symbolic_links(read_rows, tmp_path):
    (tmp_path / "link").symlink_to("m2")
    assert "an input on line 3" in read_rows("pan,ms,output\np1,m1,link\np2,m2,o2")[0].error


def test_reject_path_conflicts_protects_input_archive(read_rows, tmp_path):
    (tmp_path / "a.zip").touch()
    member_path = f"/vsizip/{tmp_path}/a.zip/pan.tif"
    first, second = read_rows(f"pan,ms,output\np1,m1,a.zip\n{member_path},m2,o2")
    assert "an input on line 3" in first.error
    assert second.pan == member_path

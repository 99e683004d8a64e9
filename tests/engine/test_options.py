"""Option declarations drive both validation and the command line."""

import numpy as np
import pytest
from click.testing import CliRunner

from siupan_core import FuseOptions, OutputOptions, PairOptions, SiupanError, TrainOptions
from siupan_core.cli import siupan
from siupan_core.options import ShiftOptions, declarations


@pytest.mark.parametrize(
    ("command", "groups"),
    [
        ("fuse", [FuseOptions, OutputOptions]),
        ("shift", [ShiftOptions]),
        ("assess", [PairOptions]),
        ("train", [TrainOptions]),
    ],
)
def test_command_help_lists_all_declared_options(command, groups):
    tokens = CliRunner().invoke(siupan, [command, "--help"]).output.split()
    flags = [option.flag for group in groups for _, option, _ in declarations(group)]
    assert [flag for flag in flags if flag not in tokens] == []
    assert ("--steps" in tokens) == (command == "fuse")


@pytest.mark.parametrize(
    ("group", "values", "message"),
    [
        (OutputOptions, {"dtype": "float8"}, "dtype='float8' is not supported; use one of uint8"),
        (FuseOptions, {"steps": 0}, "steps=0 must be an integer from 1 to 50"),
        (FuseOptions, {"steps": 1.5}, "steps=1.5 must be an integer"),
        (PairOptions, {"tile_size": 100}, "tile_size=100 .* from 64 to 4096 .* multiple of 32"),
        (FuseOptions, {"steps": "3"}, "steps='3' must be an integer"),
        (FuseOptions, {"shift": "12"}, "shift='12' must be the numbers DX DY"),
        (FuseOptions, {"weights": 3}, "weights=3 must be a path"),
        (OutputOptions, {"cog": "no"}, "cog='no' must be True or False"),
        (OutputOptions, {"creation_options": ["TILED=NO"]}, "must be a dictionary"),
        (TrainOptions, {"minutes": "1"}, "minutes='1' must be a number"),
        (TrainOptions, {"seed": -1}, "seed=-1 must be an integer from 0 to"),
    ],
)
def test_options_reject_values_outside_limits(group, values, message):
    with pytest.raises(SiupanError, match=message):
        group(**values)


def test_options_convert_numbers_to_builtin_types():
    options = FuseOptions(steps=2.0, tile_size=np.int64(128), shift=np.float32([1, 2]), seed=None)
    assert repr(options) == repr(FuseOptions(tile_size=128, shift=(1.0, 2.0)))

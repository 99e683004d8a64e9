"""Click options, generated from the option groups' declarations."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from ..errors import require
from ..options import Kind, Option, Options, declarations

Command = TypeVar("Command", bound=Callable[..., None])
OptionGroup = TypeVar("OptionGroup", bound=Options)

FILE = click.Path(path_type=Path, readable=False)  # the engine validates paths itself
# GDAL dataset names stay strings: Path would merge the slashes of /vsizip//a.zip or vrt://a.tif.
DATASET = click.Path(path_type=str, readable=False)

pan_argument = click.argument("pan", type=DATASET)
ms_argument = click.argument("ms", type=DATASET, nargs=-1)
no_shift_option = click.option("--no-shift", is_flag=True, help="Use the georeferencing as it is.")


def parse_band_list(text: str) -> list[int | str]:
    """Split a list such as 3,2,1 or 1-4,nir into the tokens that `select_bands` resolves."""
    return [int(token) if token.strip().isdecimal() else token for token in text.split(",")]


def _parse_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key and separator):
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key, value


def _get_click_settings(option: Option) -> dict[str, Any]:
    if option.kind is Kind.KEY_VALUES:
        settings = {"type": _parse_key_value, "multiple": True, "default": ()}
        return settings | {"callback": lambda context, parameter, pairs: dict(pairs)}
    settings_by_kind: dict[Kind, dict[str, Any]] = {
        Kind.FLAG: {"is_flag": True},
        Kind.INTEGER: {"type": int},
        Kind.NUMBER: {"type": float},
        Kind.NUMBERS: {"type": float, "nargs": len((option.metavar or "").split())},
        Kind.TEXT: {"type": click.Choice(option.choices) if option.choices else str},
        Kind.FILE: {"type": FILE},
        Kind.OUTPUT_FILE: {"type": FILE},
        Kind.RASTER: {"type": DATASET},
        Kind.VECTOR: {"type": DATASET},
        Kind.BANDS: {"type": parse_band_list},
        Kind.CRS: {"type": str},
    }
    return settings_by_kind[option.kind]


def add_options(
    *groups: type[Options], exclude: Container[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds a click option for each field of `groups`."""
    declared = [declaration for group in groups for declaration in declarations(group)]

    def decorate(command: Command) -> Command:
        for name, option, default in reversed(declared):
            if name not in exclude:
                help_text = option.help + (f"  [default: {option.unset}]" if option.unset else "")
                settings = {"default": default, "help": help_text, "metavar": option.metavar}
                settings |= _get_click_settings(option)
                command = click.option(option.flag, name, show_default=True, **settings)(command)
        return command

    return decorate


def build_options(group: type[OptionGroup], values: Mapping[str, Any]) -> OptionGroup:
    """Construct `group` from those of a command's `values` that are its fields."""
    if values.get("no_shift"):
        require(not values.get("shift"), "Got --shift and --no-shift; pass one, not both.")
        values = {**values, "shift": (0.0, 0.0)}
    return group(**{name: values[name] for name, *_ in declarations(group) if name in values})

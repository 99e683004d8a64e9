"""A picture's stretch as stored in its tags or in a JSON file, for reuse on other scenes."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SiupanError, require
from ..results import Display
from ..runtime.files import StrPath
from .metadata import Band
from .reader import open_file

Scaling = tuple[float, float]  # the gain and offset from stored values to physical ones


def get_scaling(band: Band) -> Scaling | None:
    """Return the band's conversion to reflectance, or else any scale and offset it declares."""
    scaling = band.reflectance[:2] if band.reflectance else (band.scale, band.offset)
    return None if scaling == (1, 0) else scaling


def get_conversion(source: Scaling | None, target: Scaling | None) -> Scaling:
    """Return the gain and offset between two stored units; the identity if either is unknown."""
    if not (source and target):
        return 1.0, 0.0
    return source[0] / target[0], (source[1] - target[1]) / target[0]


class SavedStretch(NamedTuple):
    picture: str
    display: Display  # in the stored units of the scene that it was computed from
    names: Sequence[str]  # of the red, green and blue bands
    scalings: Sequence[Scaling | None]

    @classmethod
    def from_display(cls, picture: str, display: Display, bands: Sequence[Band]) -> "SavedStretch":
        rgb = [bands[number - 1] for number in display.bands]
        return cls(picture, display, [band.name for band in rgb], list(map(get_scaling, rgb)))

    def to_tags(self) -> dict[str, str]:
        return {
            "SIUPAN_PICTURE": self.picture,
            "SIUPAN_STRETCH": json.dumps(vars(self.display)),
            "SIUPAN_STRETCH_BANDS": json.dumps({"names": self.names, "scalings": self.scalings}),
        }

    def find_bands(self, bands: Sequence[Band]) -> list[int] | None:
        """Return the indices of this stretch's bands among `bands`, if they are named alike."""
        names, indices = [band.name for band in bands], [n - 1 for n in self.display.bands]
        if max(indices) < len(names) and [names[index] for index in indices] == list(self.names):
            return indices
        is_named = all(name and names.count(name) == 1 for name in self.names)
        return list(map(names.index, self.names)) if is_named else None

    def to_display(self, bands: Sequence[Band], indices: Sequence[int]) -> Display:
        """Return the stretch in the stored units of `bands`, so that equal reflectances match."""
        targets = (get_scaling(bands[index]) for index in indices)
        conversions = list(map(get_conversion, self.scalings, targets))
        black, white = (
            tuple(gain * x + offset for x, (gain, offset) in zip(points, conversions, strict=True))
            for points in (self.display.black, self.display.white)
        )
        return Display(tuple(index + 1 for index in indices), black, white, self.display.gamma)


def read_stretch(path: StrPath, picture: str) -> SavedStretch:
    """Return the stretch of the picture or JSON file at `path`, which must be of type `picture`."""
    try:
        if Path(path).suffix.lower() == ".json":
            stretch = _parse_tags(json.loads(Path(path).read_bytes()), [""] * 3)
        else:
            with open_file(str(path)) as file:
                stretch = _parse_tags(file.tags, [band.name for band in file.bands])
    except (LookupError, OSError, TypeError, ValueError) as error:
        hint = "specify a picture that SIUPan wrote"
        raise SiupanError(f"stretch_from='{path}' has no valid stretch; {hint}.") from error
    require(
        stretch.picture == picture,
        f"stretch_from='{path}' is a {stretch.picture} picture, not a {picture} one; set "
        f"picture={stretch.picture!r}, or specify another.",
    )
    return stretch


def _parse_tags(tags: Mapping[str, str], names: Sequence[str]) -> SavedStretch:
    fields = json.loads(tags["SIUPAN_STRETCH"])
    # The second tag is absent before version 0.3.
    bands: dict[str, Any] = {"names": names, "scalings": [None] * 3}
    bands |= json.loads(tags.get("SIUPAN_STRETCH_BANDS", "{}"))
    black, white = (tuple(map(float, fields[key])) for key in ("black", "white"))
    display = Display(tuple(map(int, fields["bands"])), black, white, float(fields["gamma"]))
    scalings = [(float(pair[0]), float(pair[1])) if pair else None for pair in bands["scalings"]]
    rows = zip(range(3), display.bands, black, white, bands["names"], scalings, strict=True)
    is_valid = [n > 0 and -math.inf < low < high < math.inf for _, n, low, high, *_ in rows]
    if not (all(is_valid) and 0 < display.gamma < math.inf):
        raise ValueError(display)
    return SavedStretch(tags["SIUPAN_PICTURE"], display, bands["names"], scalings)

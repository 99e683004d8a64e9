"""Parse the RPCs in RPB, Maxar XML and geom files."""

import re
from typing import Any

from rasterio.rpc import RPC

from ..validation import create_corrupt_file_error
from .listing import ProductFile

_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
# Matches "lineOffset = 1;" (RPB), "<LINENUMCOEF>1 2" (Maxar XML) and "line_num_coeff_00: 1" (geom).
_FIELD = re.compile(
    r"(?<![\w./])(line|samp|lat|long|height)_?(off|scale|num|den)(?:set|_?coeff?)?(?:_\d+)?"
    rf"\s*[:=>]([\s(]*{_NUMBER}(?:[\s,]+{_NUMBER})*)"
)
_AXES = "line", "samp", "lat", "long", "height"
_VALUE_COUNTS = {f"{axis}_{term}": 1 for axis in _AXES for term in ("off", "scale")} | {
    f"{axis}_{term}_coeff": 20 for axis in _AXES[:2] for term in ("num", "den")
}


def read_rpcs(file: ProductFile) -> RPC | None:
    """Return the RPCs in `file`, or None if it has none. Raise if they are incomplete."""
    text = file.read_text().lower()
    values: dict[str, list[float]] = {}
    for axis, term, numbers in _FIELD.findall(text):
        name = f"{axis}_{term}_coeff" if term in ("num", "den") else f"{axis}_{term}"
        values.setdefault(name, []).extend(map(float, re.findall(_NUMBER, numbers)))
    # The obsolete format A has another order of terms.
    if not values or re.search(r"polynomial_format:\s*a\b", text):
        return None
    fields: dict[str, Any] = {}
    for name, count in _VALUE_COUNTS.items():
        if len(numbers := values.get(name, [])) != count:
            reason = f"its RPCs have {len(numbers)} of {count} values for {name}"
            raise create_corrupt_file_error(file.path, reason)
        fields[name] = numbers if count > 1 else numbers[0]
    return RPC(**fields)

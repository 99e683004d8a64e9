"""Pixel rectangles. Unlike `rasterio.windows.Window`, they do not require GDAL."""

from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle of pixels; `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def add_margin(self, margin: int) -> "Box":
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def align_to_grid(self, size: int) -> "Box":
        """Return the smallest enclosing box whose edges are multiples of `size`."""
        top, left = (edge // size * size for edge in self[:2])
        bottom, right = (-(-edge // size) * size for edge in self[2:])
        return Box(top, left, bottom, right)

    def intersection(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, max(bottom, top), max(right, left))

    def relative_to(self, other: "Box") -> "Box":
        """Return this box in coordinates whose origin is the top left corner of `other`."""
        top, left = other.top, other.left
        return Box(self.top - top, self.left - left, self.bottom - top, self.right - left)

    def iterate_tiles(self, height: int, width: int | None = None) -> Iterator["Box"]:
        """Yield the intersections with a grid anchored at (0, 0), row by row; square by default."""
        width = width or height
        for top in range(self.top // height * height, self.bottom, height):
            for left in range(self.left // width * width, self.right, width):
                yield self.intersection(Box(top, left, top + height, left + width))

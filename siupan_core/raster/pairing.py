"""Placement of the MS on the PAN grid, with fallbacks for missing or wrong georeferencing."""

import warnings

import numpy as np

from ..errors import SiupanError, SiupanWarning
from ..image.arrays import RATIO_LIMITS
from ..image.box import Box
from ..image.pair import Image, Pair, Placement
from .alignment import AlignedImage, align_image, get_footprint
from .grid import Grid
from .mosaic import MAX_TILE_OVERLAP
from .oversampling import restore_native_resolution

MIN_RATIO, MAX_RATIO = RATIO_LIMITS
CROP_RATIO_TOLERANCE = 0.01  # relative deviation from an integer of the ratio of two crop centers


def align_pair(
    pan: Image, pan_grid: Grid, ms: Image, ms_grid: Grid, allow_equal_pixels: bool = False
) -> Pair:
    """Return the two images as a `Pair`, with a warning for each assumption."""
    if placement := _find_placement_by_crop_offsets(pan_grid, ms_grid):
        _warn_assumption(
            f"'{pan.name}' and '{ms.name}' have only pixel offsets in two larger images, which are "
            f"taken to cover the same ground at a ratio of {placement.ratio:g}."
        )
        return Pair(pan, ms, placement, footprint_assumed=True)
    result = _align_by_georeferencing(pan, pan_grid, ms, ms_grid)
    if not isinstance(result, str):
        return Pair(pan, *_ensure_supported_ratio(pan, result, allow_equal_pixels))
    if not (placement := _find_placement_by_size(pan.box, ms.box)):
        raise SiupanError(
            f"{result}, and images of {pan.box.right} x {pan.box.bottom} and {ms.box.right} x "
            f"{ms.box.bottom} pixels cannot cover the same ground; georeference both, or crop "
            "them to one area."
        )
    aligned = _ensure_supported_ratio(pan, AlignedImage(ms, placement), allow_equal_pixels)
    _warn_assumption(f"{result}, so the two images are taken to cover the same ground.")
    return Pair(pan, *aligned, footprint_assumed=True)


def _warn_assumption(message: str) -> None:
    warnings.warn(message, SiupanWarning, stacklevel=2)


def _align_by_georeferencing(
    pan: Image, pan_grid: Grid, ms: Image, ms_grid: Grid
) -> AlignedImage | str:
    """Return the aligned MS, or the reason why the georeferencing is unusable."""
    names, by_size = f"'{pan.name}' and '{ms.name}'", _find_placement_by_size(pan.box, ms.box)
    if not pan_grid.is_georeferenced and not ms_grid.is_georeferenced:
        return f"{names} have no georeferencing"
    if not pan_grid.is_georeferenced or not ms_grid.is_georeferenced:
        return f"'{ms.name if pan_grid.is_georeferenced else pan.name}' has no georeferencing"
    if pan_grid.transform and ms_grid.transform:
        is_copied = np.allclose(pan_grid.transform[:6], ms_grid.transform[:6], rtol=1e-9, atol=0)
    else:
        is_copied = pan_grid.uses_rpcs and pan_grid.rpcs == ms_grid.rpcs
    if is_copied and by_size and max(by_size.ratio, 1 / by_size.ratio) >= MIN_RATIO:
        return f"'{ms.name}' has the same georeferencing as '{pan.name}' but another size"

    aligned = align_image(ms, ms_grid, pan_grid)
    if not (pan_grid.map_crs and ms_grid.map_crs):
        problem = f"'{ms.name if pan_grid.map_crs else pan.name}' has no CRS"
        if not aligned or not _is_ratio_in_range(aligned.placement, 1 / MIN_RATIO):
            return f"{problem} and its coordinates do not match the other image's"
        if pan_grid.map_crs or ms_grid.map_crs:
            _warn_assumption(f"{problem}, so the other image's CRS is assumed.")
    if not aligned:
        # Tools that crop or resample often keep the RPCs or GCPs of the whole scene.
        if by_size and not (pan_grid.transform or ms_grid.transform):
            return f"The RPCs or GCPs of {names} do not agree"
        hint = "use two images of the same area, or correct their georeferencing"
        raise SiupanError(f"{names} do not overlap; {hint}.")
    if pan_grid.uses_rpcs != ms_grid.uses_rpcs:
        name = pan.name if pan_grid.uses_rpcs else ms.name
        _warn_assumption(f"'{name}' is located by its RPCs on flat terrain at their mean height.")
    return aligned


def _find_placement_by_crop_offsets(pan_grid: Grid, ms_grid: Grid) -> Placement | None:
    """Return the placement if each geotransform is only a crop's pixel offset in its scene."""
    pan, ms = pan_grid.transform, ms_grid.transform
    if not (pan and ms) or pan == ms or pan_grid.crs or ms_grid.crs:
        return None
    if any((t.a, t.b, t.d, t.e) != (1, 0, 0, 1) for t in (pan, ms)):
        return None
    ratios = pan_grid.to_map(pan_grid.center) / ms_grid.to_map(ms_grid.center).clip(1)
    ratio = float(ratios.mean().round())
    if not MIN_RATIO <= ratio <= MAX_RATIO or abs(ratios / ratio - 1).max() > CROP_RATIO_TOLERANCE:
        return None
    placement = Placement(ratio, ratio, ratio * ms.c - pan.c, ratio * ms.f - pan.f)
    overlap = get_footprint(placement, ms_grid.box).intersection(pan_grid.box)
    return placement if overlap.area else None


def _find_placement_by_size(pan_box: Box, ms_box: Box) -> Placement | None:
    """Return the placement for equal footprints, or None if the aspect ratios differ."""
    pan_size, ms_size = np.array(pan_box.shape[::-1]), np.array(ms_box.shape[::-1])
    ratios = pan_size / ms_size
    ratio = float(ratios.mean().round())
    remainder = pan_size - ratio * ms_size
    if (np.abs(remainder) < ratio).all():  # less than one MS pixel, as in Landsat's 2n - 1 pixels
        return Placement(ratio, ratio, *(remainder / 2).tolist())
    has_same_aspect = abs(np.log(ratios[0] / ratios[1])) < 0.02 + 1 / ms_size.min()
    return Placement(*ratios.tolist()) if has_same_aspect else None


def _is_ratio_in_range(placement: Placement, min_ratio: float = MIN_RATIO) -> bool:
    ratios = placement.ratio_x, placement.ratio_y
    return min_ratio - 1e-6 <= min(ratios) and max(ratios) <= MAX_RATIO + 1e-6


def _ensure_supported_ratio(
    pan: Image, aligned: AlignedImage, allow_equal_pixels: bool
) -> AlignedImage:
    """Return `aligned`, decimated if it is upsampled. Raise if its ratio is out of range."""
    ms, placement = aligned
    if _is_ratio_in_range(placement):
        return aligned
    if placement.ratio <= 1 / MIN_RATIO:
        problem = f"The PAN '{pan.name}' has larger pixels than the MS '{ms.name}'"
        raise SiupanError(f"{problem}; swap the two inputs.")
    if placement.ratio >= MIN_RATIO:
        raise SiupanError(
            f"The pixels of '{ms.name}' are {placement.ratio_x:.3g} x {placement.ratio_y:.3g} "
            f"times those of '{pan.name}', outside the range of {MIN_RATIO:g} to {MAX_RATIO:g}; "
            "check that they are the MS and the PAN of one scene, with correct georeferencing."
        )
    footprint = get_footprint(placement, ms.box)
    overlap = footprint.intersection(pan.box).area
    if ms.band_count == 1 and overlap < MAX_TILE_OVERLAP * min(footprint.area, pan.box.area):
        raise SiupanError(
            f"'{ms.name}' and '{pan.name}' look like adjacent tiles, but are not on one grid; "
            "fuse each scene separately, or merge them first (in QGIS: Build Virtual Raster)."
        )
    native = restore_native_resolution(pan, aligned)
    if not native or not _is_ratio_in_range(native.placement):
        if allow_equal_pixels:
            return aligned
        raise SiupanError(
            f"'{ms.name}' has about the pixel size of '{pan.name}' and does not look upsampled, "
            "so there is nothing to sharpen; use the original, lower-resolution MS."
        )
    _warn_assumption(
        f"'{ms.name}' looks upsampled, so it is downsampled to {native.placement.ratio_x:.3g} x "
        f"{native.placement.ratio_y:.3g} PAN pixels; the original MS would give a better result."
    )
    return native

"""A smooth shift field, fitted from coarse to fine to the Lucas-Kanade equations of its nodes.

Between two dates, much of the detail that appears to move is shadow, parallax or changed ground.
So each scale is applied only as far as it predicts nodes that were held out of its estimate.

Tensors are (1, channels, rows, columns) over nodes. A node's shift solves `hessian` @ shift =
`rhs`, and the channels of `hessian` are xx, xy and yy.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..sensor.filters import apply_gaussian_blur
from ..sensor.regression import solve_ridge
from ..sensor.shift_field import ShiftField, get_cell_centers, sum_cells
from .field_solver import (
    SMOOTHING_SIGMA_NODES,
    apply_hessian,
    predict_held_out_shifts,
    solve_shifts,
    solve_smoothed_shifts,
)

# In pixels, for each iteration at one scale. Tolerant weights find a hill that the coarser scales
# miss, and strict ones then reject a roof. Each iteration also undoes some of the smoothing.
MODEL_ERRORS = 1.0, 0.3, 0.0
OUTLIER_CHI_SQUARE = 6.0  # the 95% quantile for two degrees of freedom; it halves a node's weight


def get_node_shifts(field: ShiftField) -> Tensor:
    return field.node_shifts.movedim(-1, 0)[None].float()


def _weight_equations(
    hessian: Tensor, rhs: Tensor, shifts: Tensor, model_error: float = 0
) -> Tensor:
    """Return the Hessian and the gradient at `shifts`, with Cauchy weights against outliers.

    `model_error` is a standard deviation that adds to each node's own.
    """
    gradient = rhs - apply_hessian(hessian, shifts)
    chi_square = (gradient * solve_shifts(hessian, gradient)).sum(1, True)
    variance_ratio = 1 + model_error**2 * hessian[:, ::2].mean(1, True)
    return torch.cat([hessian, gradient], 1) / (variance_ratio + chi_square / OUTLIER_CHI_SQUARE)


def refit_affine(hessian: Tensor, rhs: Tensor, field: ShiftField) -> ShiftField:
    """Return `field` with its affine part refitted."""
    points = get_cell_centers(field.box, field.spacing).flatten(0, 1)
    center, size = points.mean(0), max(field.box.shape)
    design = F.pad((points - center) / size, (0, 1), value=1)
    for model_error in (*MODEL_ERRORS, 0, 0):
        terms = _weight_equations(hessian, rhs, get_node_shifts(field), model_error)
        terms = terms[0].flatten(1).double()
        xx, xy, yy = (design.T * terms[:3, None]) @ design
        normal_matrix = torch.cat([torch.cat([xx, xy], 1), torch.cat([xy, yy], 1)])
        step = solve_ridge(normal_matrix, (terms[3:] @ design).flatten(), 0, 1).view(2, 3)
        field = add_affine(field, step.T, center, size)
    return field


def add_affine(field: ShiftField, coefficients: Tensor, center: Tensor, size: int) -> ShiftField:
    """Add the (3, 2) `coefficients` of x, y and 1, where (x, y) = (point - `center`) / `size`."""
    slopes = coefficients[:2].T / size
    offset = coefficients[2] - slopes @ center
    return replace(field, affine=field.affine + torch.cat([slopes, offset[:, None]], 1))


def _solve_validated_step(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Return the smoothed step, times the local gain at which it best predicts held-out nodes."""
    prediction = predict_held_out_shifts(hessian, gradient, 2)
    products = torch.cat([gradient, apply_hessian(hessian, prediction)]) * prediction
    observed, predicted = apply_gaussian_blur(products.sum(1, True), 3 * SMOOTHING_SIGMA_NODES)
    return (observed / (predicted + 1e-9)).clamp(0, 1) * solve_smoothed_shifts(hessian, gradient)


def refit_nodes(hessian: Tensor, rhs: Tensor, field: ShiftField) -> ShiftField:
    """Return `field` with its nodes refitted. A node without data follows the coarser scales."""
    rows, columns = rhs.shape[2:]
    shifts, update = get_node_shifts(field), torch.zeros_like(rhs)
    # The coarsest scale has at least four nodes on its longer axis, two for each fold.
    for level in reversed(range((max(rows, columns) // 4).bit_length())):
        for model_error in MODEL_ERRORS:
            terms = _weight_equations(hessian, rhs, shifts + update, model_error)
            terms = sum_cells(terms, 2**level)
            step = _solve_validated_step(terms[:, :3], terms[:, 3:])
            update += F.interpolate(step, None, 2**level, "bilinear")[..., :rows, :columns]
    return replace(field, shifts=field.shifts + update[0])

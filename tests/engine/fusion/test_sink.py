"""Quantizing a tile on its device stores the same values as quantizing it in the writer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from siupan_core.fusion.sink import DtypeRange, TileSink
from siupan_core.options import OUTPUT_TYPES
from siupan_core.raster.writer import encode_values


@settings(max_examples=100)
@given(
    dtype=st.sampled_from([name for name in OUTPUT_TYPES if "int" in name]).map(np.dtype),
    nodata_limit=st.sampled_from([None, "min", "max"]),
    values=st.lists(st.floats(-7e4, 7e4, width=32) | st.floats(-300, 300, width=32), min_size=1),
)
def test_to_array_matches_writer_quantization(dtype, nodata_limit, values):
    nodata = nodata_limit and getattr(np.iinfo(dtype), nodata_limit)
    quantized = TileSink(print, dtype).to_array(torch.tensor([[values]]))
    assert quantized.dtype == (dtype if dtype.itemsize <= 2 else np.float32)
    floats = np.array([[values]], np.float32)
    assert np.array_equal(
        encode_values(quantized, None, dtype, nodata), encode_values(floats, None, dtype, nodata)
    )


@pytest.mark.parametrize("nodata", [0, 100])
def test_to_array_avoids_nodata_inside_dtype_range(nodata):
    dtype = np.dtype("int16")
    quantized = TileSink(print, dtype).to_array(torch.tensor([[[-1.0, 0.2, 1.0]]]) + nodata)
    assert (encode_values(quantized, None, dtype, nodata) - nodata).ravel().tolist() == [-1, 1, 1]


@pytest.mark.parametrize(("ms_dtype", "expected"), [("uint8", 0), ("uint16", 1), ("float32", 2)])
def test_count_clipped_values_counts_only_limits_tighter_than_ms(ms_dtype, expected):
    sink = TileSink(print, np.dtype("uint8"), DtypeRange.from_dtype(np.dtype(ms_dtype)))
    values = torch.tensor([[[-0.6, -0.4, 255.4, 255.6, torch.nan, 300]]])
    valid = torch.tensor([[True] * 5 + [False]])
    assert sink.count_clipped_values(values, valid) == expected

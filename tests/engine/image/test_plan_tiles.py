"""Tile sizes and worker counts under a memory limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siupan_core.image.box import Box
from siupan_core.image.tiling import BYTES_PER_VALUE, MIN_TILE_SIZE, plan_tiles
from siupan_core.runtime import resources


def plan_with_memory(free_mb, *arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "get_available_memory", lambda: free_mb << 20)
        return plan_tiles(*arguments, **keywords)


@settings(max_examples=60)
@given(
    free_mb=st.integers(300, 64_000),
    thread_count=st.integers(1, 64),
    channel_count=st.integers(1, 60),
    origin=st.integers(-2000, 2000),
    shape=st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
)
def test_plan_tiles_covers_box_within_memory(free_mb, thread_count, channel_count, origin, shape):
    box = Box(origin, origin, origin + shape[0], origin + shape[1])
    tiles, worker_count = plan_with_memory(free_mb, box, channel_count, thread_count, halo=64)
    assert sum(tile.intersection(box).area for tile in set(tiles)) == box.area
    max_area = max(tile.add_margin(64).area for tile in tiles)
    assert worker_count * max_area * channel_count * BYTES_PER_VALUE < free_mb << 20

    # The planner may trade workers for larger tiles, which spend less time on halos. So a thread
    # may stay idle only if one more worker with the largest allowed tile would not fit.
    max_height = 1024 if channel_count <= 32 else 512
    worker_mb = (max_height + 2 * 64) * (1024 + 2 * 64) * channel_count * 16 / 2**20 + 32
    assert worker_count == thread_count or (worker_count + 1) * worker_mb > 0.6 * free_mb

    # With the smallest tiles there is no such trade, and 400 MB per thread always suffices.
    plan = plan_with_memory(free_mb, box, channel_count, thread_count, MIN_TILE_SIZE, halo=64)
    assert plan.worker_count == thread_count or free_mb < 400 * thread_count


# With 13 channels and a halo of 96, a worker needs 325 MB at size 1024 and 130 MB at size 512, and
# workers may use 60% of the free memory.
@pytest.mark.parametrize(
    ("scene_size", "thread_count", "free_mb", "expected_size", "expected_workers"),
    [
        (8192, 2, 16_000, 1024, 2),
        (1024, 2, 16_000, 512, 2),  # a single tile would leave one core idle
        (26_000, 32, 16_000, 1024, 9600 // 325),  # 32 smaller tiles would lose more to halos
        (26_000, 32, 6_000, 512, 3600 // 130),
        (26_000, 2, 200, 256, 1),
    ],
)
def test_plan_tiles_selects_fastest_size(
    scene_size, thread_count, free_mb, expected_size, expected_workers
):
    plan = plan_with_memory(free_mb, Box(0, 0, scene_size, scene_size), 13, thread_count, halo=96)
    assert (plan.tiles[0].shape[0], plan.worker_count) == (expected_size, expected_workers)


@pytest.mark.parametrize(
    ("channel_count", "expected_shape"),
    [
        (32, (1024, 1024)),
        (36, (512, 1024)),
        (104, (512, 512)),
        (228, (256, 512)),
        (600, (256, 256)),
    ],
)
def test_plan_tiles_halves_tile_area_for_many_channels(channel_count, expected_shape):
    plan = plan_with_memory(16_000, Box(0, 0, 8192, 8192), channel_count, 2, halo=96)
    assert {tile.shape for tile in plan.tiles} == {expected_shape}

"""`siupan batch --scheduler` with a real scheduler and worker processes on loopback."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext

import dask
import distributed
import numpy as np
import pytest
from distributed.core import Status
from distributed.worker_state_machine import PauseEvent
from scenes import make_scene, read_raster, write_scene_pair

from siupan_core import FuseOptions, OutputOptions, SiupanError, fuse, fuse_batch
from siupan_core.api.batch import cluster
from siupan_core.api.batch.manifest import Row
from siupan_core.runtime.files import try_lock

# The first worker to write a tile of 1.tif records its process id and blocks until it is killed.
BLOCKING_PRELOAD = """
import os, pathlib, time
from siupan_core.raster.writer import GeoTiffWriter

def write(self, *arguments, write=GeoTiffWriter.write):
    write(self, *arguments)
    marker = pathlib.Path("blocked")
    if pathlib.Path(self._path).name == "1.tif" and not marker.is_symlink():
        marker.symlink_to(str(os.getpid()))
        time.sleep(600)

GeoTiffWriter.write = write
"""
TIMEOUT_SECONDS = 120


@pytest.fixture
def scheduler():
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def thread_cluster(monkeypatch):
    """A cluster without workers, whose workers would be threads that never pause by themselves."""
    monkeypatch.setattr(cluster, "_job_lock", nullcontext())
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(
        n_workers=0, threads_per_worker=1, processes=False, memory_limit=0, **addresses
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def workers(scheduler, tmp_path):
    """Yield two worker processes, by process id."""
    (tmp_path / "preload.py").write_text(BLOCKING_PRELOAD)
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
    command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
    command += ["--no-nanny", "--nthreads=1", f"--preload={tmp_path / 'preload.py'}"]
    processes = [
        subprocess.Popen([*command, "--local-directory=."], cwd=tmp_path) for _ in range(2)
    ]
    yield {worker.pid: worker for worker in processes}
    for worker in processes:
        worker.kill()
        worker.wait()


@pytest.fixture
def pairs(tmp_path):
    """Return a list with three valid rows and one whose inputs do not exist."""
    for index in range(3):
        write_scene_pair(tmp_path / str(index), make_scene(128, seed=index))
    rows = [f"{index}/pan.tif,{index}/ms.tif,out/{index}.tif" for index in range(4)]
    (tmp_path / "out").mkdir()
    (tmp_path / "pairs.csv").write_text("\n".join(["pan,ms,output", *rows]))
    return tmp_path / "pairs.csv"


def test_fuse_batch_reschedules_row_of_killed_worker(scheduler, workers, pairs, tmp_path):
    scheduler.wait_for_workers(2, TIMEOUT_SECONDS)
    output_directory, marker, deadline = (
        tmp_path / "out",
        tmp_path / "blocked",
        time.monotonic() + TIMEOUT_SECONDS,
    )

    def kill_blocked_worker(fraction, stage):
        assert time.monotonic() < deadline
        if marker.is_symlink() and (worker := workers[int(marker.readlink().name)]).poll() is None:
            assert list(output_directory.rglob("1.tif"))
            assert not (output_directory / "1.tif").exists()
            worker.kill()
            worker.wait()

    result = fuse_batch(pairs, progress=kill_blocked_worker, scheduler=scheduler.scheduler_address)
    assert sorted(worker.poll() is None for worker in workers.values()) == [False, True]
    assert [row.status for row in result.rows] == ["fused"] * 3 + ["failed"]
    assert "does not exist" in result.rows[3].error
    remaining_names = {path.name for path in output_directory.rglob("*") if path.suffix != ".lock"}
    assert remaining_names == {
        ".siupan-batch",
        *(f"{i}.tif{suffix}" for i in range(3) for suffix in ("", ".json")),
    }
    for index in "012":
        fuse(tmp_path / index / "pan.tif", tmp_path / index / "ms.tif", tmp_path / "expected.tif")
        difference = read_raster(output_directory / f"{index}.tif") - read_raster(
            tmp_path / "expected.tif"
        )
        assert np.abs(difference).max() <= 1
    assert fuse_batch(pairs).skipped == 3


def test_fuse_batch_raises_when_scheduler_is_lost(scheduler, pairs, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 2)

    def close_scheduler(fraction, stage):
        assert stage == "Waiting for a worker"
        scheduler.close()

    with pytest.raises(SiupanError, match="run the list again"):
        fuse_batch(pairs, progress=close_scheduler, scheduler=scheduler.scheduler_address)
    assert scheduler.status.name == "closed"


def test_fuse_batch_raises_when_scheduler_is_unresponsive(scheduler, pairs):
    def block_scheduler(fraction, stage):
        scheduler.scheduler.handlers["processing"] = lambda: asyncio.sleep(2)

    address = scheduler.scheduler_address
    with pytest.raises(SiupanError, match=r"was lost.*timed out"):
        fuse_batch(pairs, progress=block_scheduler, scheduler=address, worker_timeout=1)


def test_fuse_batch_rejects_address_without_scheduler(pairs, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as reserved, pytest.raises(SiupanError, match="Cannot connect"):
        reserved.bind(("127.0.0.1", 0))
        fuse_batch(pairs, scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")


def test_run_on_cluster_assigns_rows_only_to_idle_workers(monkeypatch, tmp_path):
    worker_count, results = 20, []  # from 20 workers, Dask assigns round-robin
    all_started = threading.Event()
    rows = [Row(line, "pan", (), tmp_path / "out.tif") for line in range(worker_count + 3)]

    def run_row(row, *arguments):
        if row == rows[-1]:
            all_started.set()
        elif row.line < worker_count - 1:  # these rows block all workers except one
            all_started.wait(TIMEOUT_SECONDS)
        return row.create_failed_result(distributed.get_worker().address)

    monkeypatch.setattr(cluster, "run_row", run_row)
    monkeypatch.setattr(cluster, "_job_lock", nullcontext())  # these workers share a process
    no_profiling = {"worker.profile.enabled": False, "admin.system-monitor.gil.enabled": False}
    cluster_options = {
        "n_workers": worker_count,
        "threads_per_worker": 4,
        "processes": False,
        "protocol": "tcp",
    }
    with (
        dask.config.set({f"distributed.{key}": value for key, value in no_profiling.items()}),
        distributed.LocalCluster(
            host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0, **cluster_options
        ) as local_cluster,
    ):
        address, options = local_cluster.scheduler_address, (FuseOptions(), OutputOptions())
        cluster.run_on_cluster(
            address, rows, options, results.append, lambda stage: None, TIMEOUT_SECONDS
        )
    assert sorted(Counter(result.error for result in results).values()) == [1] * (
        worker_count - 1
    ) + [4]


def add_workers(local_cluster, count):
    local_cluster.scale(count)
    local_cluster.wait_for_workers(count, TIMEOUT_SECONDS)
    return sorted(local_cluster.workers.values(), key=lambda worker: worker.address)


def pause_worker(local_cluster, worker, notify_scheduler=True):
    async def set_status():
        if notify_scheduler:
            worker.status = Status.paused
        else:
            worker.handle_stimulus(PauseEvent(stimulus_id="test"))

    local_cluster.sync(set_status)


def test_fuse_batch_times_out_without_workers(scheduler, pairs):
    with pytest.raises(SiupanError, match=r"no worker for 0\.1 s.*--worker-timeout"):
        fuse_batch(pairs, scheduler=scheduler.scheduler_address, worker_timeout=0.1)


def test_fuse_batch_times_out_when_last_worker_pauses(thread_cluster, pairs, monkeypatch):
    (worker,), results, stages = add_workers(thread_cluster, 1), [], []

    def run_row(row, *arguments):
        pause_worker(thread_cluster, worker)
        return row.create_failed_result("finished")

    monkeypatch.setattr(cluster, "run_row", run_row)
    keywords = {"scheduler": thread_cluster.scheduler_address, "on_row": results.append}
    with pytest.raises(SiupanError, match=r"paused at their memory limit.*--memory-limit"):
        fuse_batch(pairs, None, None, lambda _, s: stages.append(s), worker_timeout=1, **keywords)
    assert [result.error for result in results] == ["finished"]
    assert stages[-1] == "Waiting for a worker: 1 paused at the memory limit"


def test_fuse_batch_reassigns_row_of_paused_worker(thread_cluster, pairs, monkeypatch):
    paused, other = add_workers(thread_cluster, 2)
    pause_worker(thread_cluster, paused, notify_scheduler=False)  # so that it is assigned a row
    thread_cluster.sync(thread_cluster.scheduler.extensions["stealing"].stop)

    def run_row(row, *arguments):
        return row.create_failed_result(distributed.get_worker().address)

    def report_progress(fraction, stage):
        assert time.monotonic() < deadline
        if paused.state.tasks:
            pause_worker(thread_cluster, paused)

    monkeypatch.setattr(cluster, "run_row", run_row)
    monkeypatch.setattr(cluster, "REASSIGN_SECONDS", 0)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    result = fuse_batch(pairs, progress=report_progress, scheduler=thread_cluster.scheduler_address)
    assert [row.error for row in result.rows] == [other.address] * 4


def test_fuse_batch_scales_adaptive_cluster_from_zero(thread_cluster, pairs, monkeypatch):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)  # each row needs a concurrent one

    def run_row(row, *arguments):
        barrier.wait()
        return row.create_failed_result("finished")

    monkeypatch.setattr(cluster, "run_row", run_row)
    thread_cluster.adapt(minimum=0, maximum=2, interval="50ms", target_duration="100ms")
    result = fuse_batch(pairs, scheduler=thread_cluster.scheduler_address)
    assert [row.error for row in result.rows] == ["finished"] * 4


def test_fuse_batch_fails_row_that_stays_locked(thread_cluster, pairs, tmp_path):
    add_workers(thread_cluster, 1)
    pairs.write_text("pan,ms,output\n0/pan.tif,0/ms.tif,out/0.tif")
    with try_lock(tmp_path / "out/.siupan-batch/0.tif.lock"):
        result = fuse_batch(pairs, scheduler=thread_cluster.scheduler_address, worker_timeout=1)
    assert "unresponsive worker has held" in result.rows[0].error

"""The cache keeps to its size, and drops nothing but its own campaigns that nobody uses."""

import os
import subprocess
import sys

import pytest
from projects import Project, new_subject

from pytest_dnnfault import run_campaign
from pytest_dnnfault.campaign.cache import Store

HOLDER = """
import sys
from pathlib import Path
from pytest_dnnfault.campaign.eviction import Lease

lease = Lease(Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.npz"))


def work(folder, seed, most_bytes=10**9):
    store = Store(folder, most_bytes=most_bytes)
    return run_campaign(new_subject(), trials=200, seed=seed, cache=store).runner.work.trials


def age(folder):
    """A minute passes, since file times are too coarse to order quick runs."""
    for path in folder.iterdir():
        then = path.stat().st_mtime - 60
        os.utime(path, (then, then))


def test_the_campaign_used_longest_ago_goes_first(tmp_path):
    for seed in (0, 1, 2, 0):
        work(tmp_path, seed)
        age(tmp_path)
    three = size_of(tmp_path)
    work(tmp_path, 3, most_bytes=three)
    assert size_of(tmp_path) == three
    assert [work(tmp_path, seed) > 0 for seed in range(4)] == [False, True, False, False]


def test_a_folder_has_a_limit_by_default(tmp_path):
    run_campaign(new_subject(), trials=200, cache=tmp_path)
    (shard,) = tmp_path.rglob("*.npz")
    # A sparse file, which takes no room.
    os.truncate(shard, 1001 * 10**6)
    run_campaign(new_subject(), trials=200, seed=1, cache=tmp_path)
    assert not shard.parent.exists()
    assert size_of(tmp_path) > 0


def test_other_files_stay(tmp_path):
    cache = tmp_path / "cache"
    work(cache, 0)
    work(tmp_path / "elsewhere", 5)
    (shard,) = cache.rglob("*.npz")
    (linked,) = (tmp_path / "elsewhere").rglob("*.npz")
    (cache / linked.parent.name).symlink_to(linked.parent)
    others = [
        cache / "model.npz",
        cache / "data" / "data-0-0.npz",
        cache / ("a" * 32) / "weights.npz",
        cache / ("a" * 32) / "lock",
        shard.with_name("mine.npz"),
        shard.with_name(f"{shard.stem}-copy.npz"),
    ]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    work(cache, 1, most_bytes=0)
    assert not shard.exists()
    assert all(path.exists() for path in [*others, linked])


def test_a_campaign_stays_for_as_long_as_another_process_uses_it(tmp_path):
    work(tmp_path, 0)
    (shard,) = tmp_path.rglob("*.npz")
    command = [sys.executable, "-c", HOLDER, shard.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        work(tmp_path, 1, most_bytes=0)
        assert shard.exists()
        holder.kill()
    work(tmp_path, 2, most_bytes=0)
    assert not shard.parent.exists()


def test_a_live_campaign_keeps_its_trials_between_its_gates(tmp_path):
    campaign = run_campaign(new_subject(), cache=tmp_path)
    work(tmp_path, 1, most_bytes=0)
    assert run_campaign(new_subject(), cache=tmp_path).runner.work.trials == 0 < len(campaign.trials)


def test_the_trials_in_memory_keep_to_the_limit():
    store = Store(most_bytes=50_000)
    for seed in range(6):
        run_campaign(new_subject(), trials=200, seed=seed, cache=store)
    assert len(store.memory) == 2


@pytest.mark.parametrize(("megabytes", "kept"), [(0.1, 1), (1, 2)])
def test_the_setting_limits_pytests_cache(pytester, megabytes, kept):
    project = Project(pytester, "def test_it(fault_campaign): ...")
    for seed in range(2):
        project.run(f"--fault-seed={seed}", "-o", f"fault_cache_megabytes={megabytes}").assert_outcomes(
            passed=1
        )
    assert len(list((project.path / ".pytest_cache").rglob("*.npz"))) == kept

"""What the CPU backend meets on real hosts: containers, damaged caches and other busy processes."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny_model, tokens

import qbackend
from qbackend.backends.cpu import cgroups, compiler
from qbackend.backends.cpu.threads import openmp_region
from qbackend.loading import contention
from qbackend.utils.threads import limited_threads

MB = 10**6
HOST = 1000 * MB
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def lay_out_groups(tmp_path, monkeypatch):
    """Makes folders that stand for a process's view of its control groups."""

    def lay_out(membership, mounts, files):
        folder = str(tmp_path / "control groups").replace(" ", r"\040")
        lines = [f"3 2 0:3 {top} {folder}/{name} rw shared:1 - {kind}" for top, name, kind in mounts]
        (tmp_path / "mountinfo").write_text("\n".join(["2 1 0:2 / / rw - ext4 /dev/root rw", *lines]))
        (tmp_path / "cgroup").write_text(membership)
        for name, content in files.items():
            path = tmp_path / "control groups" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        monkeypatch.setattr(cgroups, "PROCESS", tmp_path)

    return lay_out


def test_version_2_limits_of_outer_groups_apply_and_page_cache_is_free(lay_out_groups):
    files = {
        "v2/pod/memory.max": 500 * MB,
        "v2/pod/memory.current": 480 * MB,
        # Shared memory counts as "file", but cannot be dropped.
        "v2/pod/memory.stat": f"file {150 * MB}\nshmem {50 * MB}\nactive_file {30 * MB}\ninactive_file {70 * MB}",
        "v2/pod/cpu.max": "250000 100000",
        "v2/pod/box/memory.max": 300 * MB,
        "v2/pod/box/memory.current": 10 * MB,
        "v2/pod/box/cpu.max": "800000 100000",
        "v2/pod/box/job/memory.max": "max",
        "v2/pod/box/job/cpu.max": "max 100000",
        "v2/other/memory.max": MB,
    }
    lay_out_groups("0::/pod/box/job", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert cgroups.free_memory(HOST) == 120 * MB
    assert cgroups.total_memory(HOST) == 300 * MB
    assert cgroups.cpu_quota(16) == 3
    assert cgroups.free_memory(MB) == MB
    assert cgroups.cpu_quota(2) == 2


def test_version_1_in_a_container_that_sees_only_its_own_groups(lay_out_groups):
    mounts = [
        ("/docker/a", "memory", "cgroup cgroup rw,memory"),
        ("/docker/a", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/docker/b", "neighbour", "cgroup cgroup rw,memory"),
    ]
    files = {
        "memory/memory.limit_in_bytes": V1_NO_LIMIT,
        "memory/memory.usage_in_bytes": 350 * MB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {60 * MB}\nhierarchical_memory_limit {400 * MB}",
        "memory/job/memory.limit_in_bytes": 200 * MB,
        "memory/job/memory.usage_in_bytes": 20 * MB,
        "neighbour/memory.limit_in_bytes": MB,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": 50000,
        "cpu/job/cpu.cfs_period_us": 100000,
    }
    lay_out_groups("4:memory:/docker/a/job\n3:cpuset:/\n2:cpu,cpuacct:/docker/a/job\n0::/", mounts, files)
    assert cgroups.free_memory(HOST) == 110 * MB
    assert cgroups.total_memory(HOST) == 200 * MB
    assert cgroups.cpu_quota(16) == 1


def test_a_system_without_control_groups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    assert cgroups.free_memory(HOST) == cgroups.total_memory(HOST) == HOST
    assert cgroups.cpu_quota(16) == 16


@pytest.mark.parametrize("used", [0, 21 * MB])
def test_the_plan_keeps_within_a_containers_memory(used, lay_out_groups, tmp_path):
    tiny_model("llama", vocab_size=100_000).save_pretrained(tmp_path / "model")
    qbackend.plan(tmp_path / "model", "nf4", "cpu")
    files = {"v2/memory.max": 20 * MB, "v2/memory.current": used}
    lay_out_groups("0::/", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    with pytest.raises(qbackend.PlacementError):
        qbackend.plan(tmp_path / "model", "nf4", "cpu")


def compile_afresh(dtype=torch.float32):
    """As a new process would."""
    return compiler.compile_task.__wrapped__("scheduler.work", dtype, ())


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    return tmp_path


DAMAGE = {
    "hole": lambda data: data[:1024] + bytes(1024) + data[2048:],
    "one bit": lambda data: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:],
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "garbage": lambda data: data[::-1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_cache_is_rebuilt(damage, cache_folder):
    assert compile_afresh().cache_hits == 0
    (path,) = cache_folder.rglob("*.*")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert compile_afresh().cache_hits == 0
    assert compile_afresh().cache_hits == 1


def test_another_kernels_cache_file_is_not_run(cache_folder):
    compile_afresh(torch.bfloat16)
    (other,) = cache_folder.rglob("*.nbc")
    content = other.read_bytes()
    other.unlink()
    compile_afresh()
    (path,) = cache_folder.rglob("*.nbc")
    path.write_bytes(content)
    assert compile_afresh().cache_hits == 0


def test_a_cache_file_that_cannot_be_replaced_stops_nothing(cache_folder):
    compile_afresh()
    (path,) = cache_folder.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert compile_afresh().address
    assert list(path.parent.iterdir()) == [path]


def test_a_new_process_finds_the_cached_kernel(cache_folder):
    compile_afresh()
    script = (
        "import torch; from qbackend.backends.cpu.compiler import compile_task\n"
        "print(compile_task('scheduler.work', torch.float32, ()).cache_hits)"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache_folder)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "1\n", result.stderr


def sleeping_team_exists():
    return any(thread.name == "qbackend-sleeping-team" for thread in threading.enumerate())


def comes_true(condition):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def two_threads():
    if openmp_region() is None:
        pytest.skip("torch has no GNU OpenMP here")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def threads_in_share():
    with contention.fair_share():
        return torch.get_num_threads()


def test_threads_give_way_only_while_others_need_the_cores(two_threads, monkeypatch):
    busy_cores = 2  # which torch's threads can spare
    monkeypatch.setattr(contention, "_allowed_cores", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(contention, "_seconds_used_by_others", lambda _: busy_cores * time.perf_counter())
    with contention.sharing_cores():
        time.sleep(3 * contention.WATCH_SECONDS)
        assert not sleeping_team_exists()
        assert threads_in_share() == 2
        busy_cores = 3
        assert comes_true(sleeping_team_exists)
        assert torch.get_num_threads() == 2
        with contention.fair_share():
            assert torch.get_num_threads() == 1
            assert comes_true(lambda: not sleeping_team_exists())
        busy_cores = 0
        assert comes_true(lambda: threads_in_share() == 2)
        assert comes_true(lambda: not sleeping_team_exists())


def test_another_busy_process_is_noticed_and_our_own_work_is_not(monkeypatch):
    cores = [SimpleNamespace(user=3.0, system=1.0, nice=20.0)] * 4
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: cores)
    monkeypatch.setattr("time.process_time", lambda: 5.0)
    monkeypatch.setattr("os.nice", lambda _: 0)
    assert contention._seconds_used_by_others({1, 3}) == 3
    monkeypatch.setattr("os.nice", lambda _: 10)
    assert contention._seconds_used_by_others({1, 3}) == 43


def test_a_limit_reaches_no_other_thread_and_does_not_last(two_threads):
    before = torch.__config__.parallel_info()
    with limited_threads(1), ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == 1
        assert pool.submit(torch.get_num_threads).result() == 2
    assert torch.__config__.parallel_info() == before


def test_a_busy_host_changes_no_code(two_threads, monkeypatch):
    def load_beside(busy_cores):
        monkeypatch.setattr(contention, "_seconds_used_by_others", lambda _: busy_cores * time.perf_counter())
        return qbackend.load(tiny_model("llama", num_hidden_layers=1), "nf4", "cpu", calibration=data).state_dict()

    def quantize(self, weight, hessian=None):
        if hessian is not None:
            counts.add(torch.get_num_threads())
        return usual(self, weight, hessian)

    data = tokens(4, 64)
    counts = set()
    usual = qbackend.NF4.quantize
    monkeypatch.setattr(qbackend.NF4, "quantize", quantize)
    monkeypatch.setattr(contention, "WATCH_SECONDS", 0.01)
    torch.testing.assert_close(load_beside(10_000), load_beside(0), rtol=0, atol=0)
    assert counts == {2}


def test_a_failed_load_leaves_no_thread_behind(two_threads, monkeypatch):
    def fail(*_):
        assert comes_true(sleeping_team_exists)
        raise qbackend.OptionError("It failed.")

    monkeypatch.setattr(contention, "_seconds_used_by_others", lambda cores: len(cores) * time.perf_counter())
    monkeypatch.setattr(qbackend.NF4, "quantize", fail)
    with pytest.raises(qbackend.OptionError, match="It failed"):
        qbackend.load(tiny_model("llama"), "nf4", "cpu")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("qbackend-")]


SPINNING = """
import time, torch
from qbackend.backends.cpu.threads import openmp_region
from qbackend.loading import contention

def idle_seconds():
    before = time.process_time() - time.thread_time()
    for _ in range(20):
        x.add_(1)
        time.sleep(0.01)
    return time.process_time() - time.thread_time() - before

contention._seconds_used_by_others = lambda cores: len(cores) * time.perf_counter()
torch.set_num_threads(2)
x = torch.zeros(2**16)
with contention.sharing_cores():
    time.sleep(0.5)
    inside = idle_seconds()
time.sleep(0.1)
print(inside, idle_seconds())
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux")
def test_openmp_stops_spinning_under_contention_and_spins_again_afterwards():
    """In a new process, where no other thread has a team."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    result = subprocess.run([sys.executable, "-c", SPINNING], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    inside, afterwards = map(float, result.stdout.split())
    assert 3 * inside < afterwards

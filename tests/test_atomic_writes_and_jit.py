import os
import re

import pytest

from lace_hf import atomic
from lace_hf.utils import jit
from tests.helpers import ROOT


def write(path):
    with atomic.atomic_file(path) as partial:
        partial.write_text("whole")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_killed_command_left_goes_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_SWEEP_SECONDS", 0)
    if (child := os.fork()) == 0:
        with atomic.atomic_file(tmp_path / "killed") as partial:
            partial.write_text("half")
            os._exit(0)
    os.waitpid(child, 0)
    (left,) = tmp_path.iterdir()
    old, elsewhere = tmp_path / ".lace-partial-old", tmp_path / ".lace-partial-of-another-machine"
    for folder in (old, elsewhere):
        folder.mkdir()
    os.utime(old, (0, 0))
    with atomic.atomic_file(tmp_path / "slow") as partial:
        partial.write_text("whole")
        write(tmp_path / "quick")
    assert left.name.startswith(".lace-partial-")
    assert {path.name for path in tmp_path.iterdir()} == {"slow", "quick", elsewhere.name}


def test_replacing_a_private_file_does_not_open_it_up(tmp_path):
    (tmp_path / "a").touch(0o600)
    with atomic.atomic_file(tmp_path / "a", overwrite=True) as partial:
        partial.write_text("new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    """Windows cannot replace a folder, and no system can replace a mount point."""
    (folder := tmp_path / "mine").mkdir(0o700)
    before = folder.stat()
    with pytest.raises(ZeroDivisionError), atomic.atomic_folder(folder) as partial:
        (partial / "a").write_text(str(1 / 0))
    assert list(folder.iterdir()) == []
    with atomic.atomic_folder(folder) as partial:
        (partial / "content").mkdir()
        (partial / "a").write_text("whole")
    assert {path.name for path in folder.iterdir()} == {"a", "content"}
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


def test_kernels_compile_where_no_cache_can_be_written(tmp_path, monkeypatch):
    """Permissions do not stop root, so files stand where the cache's folders would go."""
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "kernel.py").write_text(source := "def double(x):\n    return 2 * x\n")
    exec(compile(source, tmp_path / "kernel.py", "exec"), names := {"__name__": "kernel"})
    kernel = jit()(names["double"])
    assert (kernel(4), kernel.stats.cache_path) == (8, None)
    bare = [
        path.name for path in (ROOT / "lace_hf").rglob("*.py") if re.search(r"numba\.n?jit", path.read_text("utf-8"))
    ]
    assert bare == ["utils.py"]

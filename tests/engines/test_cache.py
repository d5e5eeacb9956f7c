"""The cache on its own, with entries that cost nothing to make."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_diffusion.engines.cache import EngineCache, Key
from accel_diffusion.errors import BackendError, InputError

KEY = Key("unet", "plan", {"gpu": "a", "shapes": [1, 2]})
MIB = 1 << 20
# Dies, as under SIGKILL, just before its Nth change to the folder.
DYING = """
import os, sys
from accel_diffusion.engines.cache import EngineCache, Key
folder, left = sys.argv[1], int(sys.argv[2])
def count(event, arguments):
    global left
    writes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_CREAT)
    if writes and str(arguments[0]).startswith(folder) and (left := left - 1) < 0:
        os._exit(9)
sys.addaudithook(count)
EngineCache(folder).update(Key("unet", "plan", {"gpu": "a", "shapes": [1, 2]}), lambda _: b"new")
"""


@pytest.fixture
def cache(tmp_path):
    return EngineCache(tmp_path / "engines")


def never():
    raise AssertionError("made again")


def numbered(number):
    return Key("unet", "plan", {"number": number})


def test_an_entry_is_made_once_and_keyed_by_every_fact(cache):
    assert cache.fetch(KEY, lambda: b"plan") == b"plan"
    assert cache.fetch(Key("unet", "plan", {"shapes": (1, 2), "gpu": "a"}), never) == b"plan"
    assert cache.read(Key("unet", "plan", {"gpu": "b", "shapes": [1, 2]})) is None
    assert cache.read(Key("unet", "portable", KEY.facts)) is None
    assert list(cache.find("plan", {"gpu": "a"})) == [KEY]
    assert not [*cache.find("plan", {"gpu": "b"}), *cache.find("plan", {"opset": 20})]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.text(max_size=300) | st.sampled_from(["", "../up", "a.plan.b", "/"]))
def test_any_name_stays_in_the_folder_and_can_be_cleared(tmp_path_factory, name):
    cache = EngineCache(tmp_path_factory.mktemp("names"))
    assert cache.fetch_file(Key(name, "plan", {}), lambda: b"x").parent == cache.folder
    assert len(cache.clear()) == 1
    assert not [path for path in cache.folder.iterdir() if path.is_file()]


def test_of_several_that_ask_at_once_one_makes_it(cache):
    made, ready = [], threading.Barrier(4)

    def make():
        made.append(threading.Event().wait(0.2))
        return b"plan"

    def ask(_):
        ready.wait()
        return EngineCache(cache.folder).fetch(KEY, make)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [b"plan"] * 4
    assert len(made) == 1


def test_a_failed_build_leaves_nothing_and_holds_no_lock(cache):
    with pytest.raises(ZeroDivisionError):
        cache.fetch(KEY, lambda: 1 / 0)
    assert cache.entries() == []
    assert cache.fetch(KEY, lambda: b"plan") == b"plan"


def test_a_death_at_each_step_of_a_write_leaves_the_old_the_new_or_nothing(cache):
    seen = []
    for steps in range(30):
        cache.update(KEY, lambda _: b"old")
        status = subprocess.run([sys.executable, "-c", DYING, str(cache.folder), str(steps)]).returncode
        seen.append(cache.read(KEY))
        cache.prune()
        assert all(entry.complete for entry in cache.entries())
        assert not list(cache.folder.glob("*.partial"))
        if status != 9:
            break
    assert status == 0
    assert list(dict.fromkeys(seen)) == [b"old", None, b"new"]


@pytest.mark.parametrize("suffix", [".plan", ".manifest"])
@pytest.mark.parametrize(
    "content",
    [None, b"", b"PLAN", b"[]", b"null", b'{"facts": 1}', b"\xff", b"[" * 10**5],
    ids=lambda c: repr(c)[:20],
)
def test_a_damaged_entry_is_made_again(cache, suffix, content):
    file = cache.fetch_file(KEY, lambda: b"plan").with_suffix(suffix)
    file.unlink() if content is None else file.write_bytes(content)
    assert list(cache.find("plan", {})) in ([], [KEY])
    assert cache.fetch(KEY, lambda: b"again") == cache.fetch(KEY, never) == b"again"


@pytest.mark.parametrize("writes", [0, 1], ids=["content", "manifest"])
def test_a_full_disk_costs_only_a_rebuild(cache, monkeypatch, caplog, writes):
    write, count = Path.write_bytes, iter(range(100))

    def until_full(path, data):
        if next(count) % (writes + 1) < writes:
            return write(path, data)
        write(path, data[:2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        assert cache.fetch(KEY, lambda: b"plan") == b"plan"
        assert os.strerror(errno.ENOSPC) in caplog.text
        with pytest.raises(BackendError, match="Free some space"):
            cache.fetch_file(KEY, lambda: b"plan")
    assert cache.entries() == []
    assert cache.fetch_file(KEY, lambda: b"again").read_bytes() == b"again"


def test_a_read_only_folder_serves_but_never_a_damaged_file(cache, monkeypatch):
    whole, damaged = (cache.fetch_file(numbered(number), lambda: b"plan") for number in (0, 1))
    damaged.write_bytes(b"pl")

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        for name in ("unlink", "mkdir", "write_bytes"):
            patch.setattr(Path, name, refuse)
        patch.setattr(os, "utime", refuse)
        assert cache.fetch_file(numbered(0), never) == whole
        assert cache.fetch(numbered(1), lambda: b"plan") == b"plan"
        with pytest.raises(BackendError, match="could not be written"):
            cache.fetch_file(numbered(1), lambda: b"plan")


def test_a_file_that_could_not_be_kept_is_not_made():
    with pytest.raises(BackendError, match="name another engine folder"):
        EngineCache(Path(__file__) / "engines").fetch_file(KEY, never)


def test_the_least_recently_used_go_but_never_the_one_just_made(tmp_path):
    cache = EngineCache(tmp_path, limit_gib=3.5 / 1024)
    for number in (0, 1, 2, 0, 3):
        cache.fetch(numbered(number), lambda: bytes(MIB))
    assert [key.facts["number"] for key in cache.find("plan", {})] == [3, 0, 2]
    cache.fetch(KEY, lambda: bytes(4 * MIB))
    assert list(cache.find("plan", {})) == [KEY]


def test_clear_spares_other_files_and_an_entry_being_made(cache):
    cache.fetch(KEY, lambda: b"plan")
    cache.fetch(numbered(0), lambda: b"plan")
    theirs = [
        cache.folder / name for name in ("unet.plan", "unet.onnx", f"{KEY.stem}.plan.bak", "a.manifest")
    ]
    for file in theirs:
        file.write_bytes(b"theirs")

    def clear_meanwhile(content):
        assert [entry.stem for entry in cache.clear()] == [numbered(0).stem]
        return content

    cache.update(KEY, clear_meanwhile)
    assert cache.read(KEY) == b"plan"
    cache.clear()
    assert {path for path in cache.folder.iterdir() if path.is_file()} == set(theirs)


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(InputError, match="is a file"):
        EngineCache(__file__)
    for limit in ("-1", "lots", "nan", "inf"):
        monkeypatch.setenv("ACCEL_DIFFUSION_CACHE_GIB", limit)
        with pytest.raises(InputError, match=f"number of GiB, 0 or more, not '{limit}'"):
            EngineCache()

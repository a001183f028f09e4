"""Packed copies on disk: later starts map them, and get the bits that packing afresh gives."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from engines import load_target
from safetensors.numpy import load_file, save_file
from tiny import chain_logits
from tiny_gguf import Type, write_gguf

from forerun import ForerunError, _core
from forerun.backends.native import huge_pages, idle_work, weight_cache
from forerun.backends.native.idle_work import finish_idle_work
from forerun.backends.native.weight_cache import CAP_VARIABLE
from forerun.models import identity


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Tiny models are treated as large ones."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(CAP_VARIABLE, raising=False)
    monkeypatch.setattr(weight_cache, "SMALLEST_KEPT", 0)
    monkeypatch.setattr(weight_cache, "_SPARE_DISK", 0)
    monkeypatch.setattr(identity, "_REMEMBERED_BYTES", 0)
    yield tmp_path / "cache/weights"
    finish_idle_work()


def start(model, weights="auto"):
    """The logits, and whether they came from a mapped copy."""
    backend = load_target(model, weights=weights, threads=1)
    logits = chain_logits(backend, [1, 2]).tobytes()
    finish_idle_work()
    return logits, backend.loaded.arena.is_read_only


def copies(folder):
    return set(folder.glob("*.packed"))


def overwrite(path, offset, data):
    """As `cp -p` would leave it: the same inode, size and time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("weights", ["auto", "bf16", "q4"])
def test_a_second_start_maps_the_same_bits(target, weights):
    logits, is_mapped = start(target, weights)
    assert not is_mapped
    assert start(target, weights) == (logits, True)


def test_a_gguf_file_is_mapped_and_neither_file_is_read_whole(tiny, tmp_path, monkeypatch):
    path = write_gguf(tiny(hidden_size=64, intermediate_size=96), tmp_path / "m.gguf", (Type.Q8_0, Type.Q4_0))
    logits, _ = start(path)
    monkeypatch.setattr(identity, "_hash_file", lambda _: pytest.fail("a file was hashed"))
    assert start(path) == (logits, True)


def test_a_copy_belongs_to_the_models_content(target, folder, tmp_path):
    logits, _ = start(target)
    moved = shutil.copytree(target, tmp_path / "moved")
    assert start(moved) == (logits, True)
    overwrite(moved / "model.safetensors", (moved / "model.safetensors").stat().st_size - 4, b"\0\0\0\x41")
    changed, is_mapped = start(moved)
    assert changed != logits and not is_mapped
    assert len(copies(folder)) == 2


def test_a_model_that_changes_before_its_copy_is_written_gets_none(target, draft, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(idle_work, "_IDLE_SECONDS", 30)
    model = shutil.copytree(target, tmp_path / "model")
    backend = load_target(model, threads=1)
    overwrite(model / "model.safetensors", 0, (draft / "model.safetensors").read_bytes())
    finish_idle_work()
    assert backend and not copies(folder)


def test_another_packing_of_the_same_size_has_its_own_copy(target, monkeypatch):
    for streams in (False, True):
        monkeypatch.setattr("forerun.backends.native.weights.reads_streams_faster", lambda _, streams=streams: streams)
        assert not start(target, "q8")[1]


def test_a_matrix_out_of_range_keeps_its_type_in_a_second_start(target, tmp_path, caplog):
    caplog.set_level("INFO", "forerun")
    model = shutil.copytree(target, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1e7
    save_file(tensors, model / "model.safetensors")
    logits, _ = start(model, "f16")
    assert start(model, "f16") == (logits, True)
    assert caplog.text.count("keep their type") == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: overwrite(path, 5000, b"\xff"),
        lambda path: overwrite(path, path.stat().st_size - 1, b"\x01"),
        lambda path: path.with_suffix(".digest").write_bytes(b"\xff"),
        lambda path: path.with_suffix(".digest").unlink(),
    ],
    ids=["cut", "a weight", "a flag", "its digest", "no digest"],
)
def test_a_damaged_copy_is_made_again(target, folder, damage):
    logits, _ = start(target)
    damage(*copies(folder))
    assert start(target) == (logits, False)
    assert start(target) == (logits, True)


def test_a_cache_folder_can_be_copied(target, folder, tmp_path, monkeypatch):
    logits, _ = start(target)
    monkeypatch.setenv("FORERUN_CACHE", str(shutil.copytree(folder.parent, tmp_path / "elsewhere")))
    assert start(target) == (logits, True)


@pytest.mark.parametrize("fault", ["no folder", "little room", "full while writing"])
def test_a_disk_without_room_costs_only_the_copy(target, folder, monkeypatch, caplog, fault):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        folder.parent.touch()
    elif fault == "little room":
        monkeypatch.setattr(weight_cache, "_SPARE_DISK", 10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9 + 1000))
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    logits, _ = start(target)
    assert start(target) == (logits, False)
    assert "not kept" in caplog.text
    assert not list(folder.glob("*packed*"))


def test_the_least_recently_used_copies_go_beyond_the_cap(tiny, target, draft, folder, monkeypatch):
    start(target)
    (first,) = copies(folder)
    size = first.stat().st_size
    stale, foreign = folder / f"{'0' * 24}.q4", folder / "mine.packed.txt"
    for path in (stale, foreign):
        path.write_bytes(bytes(size))
        os.utime(path, (0, 0))
    monkeypatch.setenv(CAP_VARIABLE, str(2 * size))
    start(draft)
    assert foreign.exists() and not stale.exists()
    (second,) = copies(folder) - {first}
    start(target)
    start(tiny(seed=1))
    assert first.exists() and not second.exists()
    monkeypatch.setenv(CAP_VARIABLE, str(size))
    assert start(tiny(seed=1))[1]
    assert len(copies(folder)) == len(list(folder.glob("*.digest"))) == 1


def test_a_copy_in_use_is_not_pushed_out(target, draft, folder, monkeypatch, caplog):
    start(target)
    (kept,) = copies(folder)
    monkeypatch.setenv(CAP_VARIABLE, str(kept.stat().st_size))
    backend = load_target(target, threads=1)
    start(draft)
    assert backend.loaded.arena.is_read_only
    assert copies(folder) == {kept}
    assert "in use" in caplog.text


@pytest.mark.parametrize(("cap", "smallest"), [("0", 0), ("10kB", 0), ("1GB", weight_cache.SMALLEST_KEPT)])
def test_some_models_get_no_copy(target, folder, monkeypatch, cap, smallest):
    monkeypatch.setenv(CAP_VARIABLE, cap)
    monkeypatch.setattr(weight_cache, "SMALLEST_KEPT", smallest)
    start(target)
    assert not folder.exists()


def test_a_cap_must_be_a_size(target, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, "lots")
    with pytest.raises(ForerunError, match=CAP_VARIABLE):
        start(target)


def test_a_copy_is_written_when_the_process_is_idle_and_no_sooner(target, folder, monkeypatch):
    monkeypatch.setattr(idle_work, "_IDLE_SECONDS", 0.01)
    with monkeypatch.context() as busy:
        busy.setattr(time, "process_time", time.monotonic)
        backend = load_target(target, threads=1)
        time.sleep(0.1)
        assert not folder.exists()
    deadline = time.monotonic() + 30
    while not list(folder.glob("*.digest")) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert backend and copies(folder)


def test_two_short_commands_at_once_leave_one_copy(target, folder):
    script = """if True:
        from forerun.backends.native import idle_work, weight_cache
        from forerun.cli.main import main
        from forerun.models import identity
        weight_cache.SMALLEST_KEPT = weight_cache._SPARE_DISK = 0
        idle_work._IDLE_SECONDS = 30
        identity._SEGMENT_BYTES = 2**14  # so that a thread pool hashes at the exit, as for a large model
        main()
    """
    command = [sys.executable, "-c", script, "generate", "abc", "-m", target, "--max-tokens=1", "--threads=1"]
    children = [subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [child.wait(100) for child in children] == [0, 0]
    assert sorted(path.suffix for path in folder.iterdir()) == ["", ".digest", ".packed"]  # the first is the lock


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves pages")
def test_weights_move_to_huge_pages_where_a_file_gets_none(monkeypatch):
    Path("setting").write_text("always [madvise] never")
    monkeypatch.setattr(huge_pages, "_SETTING", Path("setting"))
    page = 2**21
    data = os.urandom(4 * page)
    Path("weights").write_bytes(data)
    with Path("weights").open("rb") as file:
        arena = _core.Arena(file.fileno(), len(data))
    arena.advise_sparse_reads(0, len(data))  # which keeps it on small pages
    huge_pages.move_to_huge_pages(arena, [range(5, 3 * page + 5)])
    assert arena.bytes().tobytes() == data
    overwrite(Path("weights"), 0, bytes(len(data)))  # which shows only in the pages that are still the file's
    assert arena.bytes().tobytes() == bytes(page) + data[page : 3 * page] + bytes(page)


def test_an_arena_cannot_reach_beyond_its_file():
    Path("short").write_bytes(b"abc")
    with Path("short").open("rb") as file:
        arena = _core.Arena(file.fileno(), 3)
        with pytest.raises(ValueError, match="too short"):
            _core.Arena(file.fileno(), 4)
    assert arena.bytes().tobytes() == b"abc" and not arena.bytes().flags.writeable
    with pytest.raises(ValueError, match="outside"):
        arena.advise_sparse_reads(2, 2)

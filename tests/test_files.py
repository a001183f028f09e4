"""Atomic writes, the reader of stored files, and the limits of the machine."""

import json
import os
import platform
import resource
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file

from forerun import Engine, Sampling, files
from forerun.errors import ForerunError
from forerun.files import atomic_writer
from forerun.machine import default_threads, free_memory
from forerun.stored import StoredFormat

KILLED_WRITER = """
import os, pathlib, sys
from forerun.files import atomic_writer
with atomic_writer(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
FORMAT = StoredFormat("table", 1)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 30) | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def test_the_next_run_removes_a_killed_writers_file_and_no_living_ones(tmp_path):
    (tmp_path / ".notes.partial").write_text("not ours")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "a"]).returncode == -signal.SIGKILL
    (abandoned,) = tmp_path.glob(".a.*")
    with atomic_writer(tmp_path / "b") as living:
        assert not abandoned.exists()
        living.write(bytes(100_000))
        files._remove_abandoned.cache_clear()  # as in another process
        with atomic_writer(tmp_path / "c"):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "b", "c"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("stored") / "table"


@pytest.fixture(scope="module")
def sound(path):
    FORMAT.write(path, {"a": 1}, {"x": np.arange(6).reshape(2, 3), "y": np.ones(2)})
    return path.read_bytes()


def read_or_refuse(path, data):
    path.write_bytes(data)
    try:
        about, read = FORMAT.read(path)
    except ForerunError as error:
        message = str(error)
    else:
        assert isinstance(about, dict)
        assert sum(len(array.tobytes()) for array in read.values()) <= len(data)
        return
    assert str(path) in message
    assert "\n" not in message


@given(
    st.dictionaries(st.text(max_size=3), VALUES, max_size=3),
    st.dictionaries(
        st.text("abc.", max_size=3),
        arrays(st.sampled_from(["<i4", "<f4", "<u2"]), array_shapes(min_dims=0, min_side=0)),
        max_size=3,
    ),
)
def test_what_is_stored_comes_back_here_and_in_the_library(path, about, given_arrays):
    def plain(named):
        return {name: (array.shape, array.dtype, array.tobytes()) for name, array in named.items()}

    FORMAT.write(path, about, given_arrays)
    read_about, read = FORMAT.read(path)
    assert read_about == about
    assert plain(read) == plain(given_arrays) == plain(load_file(path))


@given(st.integers(0, 300), st.integers(0, 300), st.binary(max_size=8))
def test_any_damage_to_a_stored_file_gives_a_value_or_our_error(path, sound, start, removed, inserted):
    read_or_refuse(path, sound[:start] + inserted + sound[start + removed :])
    read_or_refuse(path, sound[:start] + inserted + sound[start + len(inserted) :])


@given(
    st.sampled_from(
        [
            *(("__metadata__", key) for key in ("forerun", "version", "about")),
            ("x", "dtype"),
            ("x", "shape"),
            ("y", "data_offsets"),
        ]
    ),
    VALUES | VALUES.map(json.dumps) | st.sampled_from(["U32", "[" * 5000, "1" * 5000, "2\n"]),
)
def test_any_header_gives_a_value_or_our_error(path, sound, place, value):
    start = 8 + int.from_bytes(sound[:8], "little")
    header = json.loads(sound[8:start])
    header[place[0]][place[1]] = value
    encoded = json.dumps(header).encode()
    read_or_refuse(path, len(encoded).to_bytes(8, "little") + encoded + sound[start:])


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce these limits")
@pytest.mark.parametrize(("kind", "counter"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_the_default_budget_fits_under_ulimit(target, kind, counter):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), counter) + 2**29, usual[1]))
    try:
        free = free_memory()
        output = Engine(target, "off", threads=1).generate("a", Sampling(max_tokens=3, min_tokens=3))
    finally:
        resource.setrlimit(kind, usual)
    assert 2**27 < free < 2**29
    assert len(output.token_ids) == 3


def test_a_refusal_for_memory_can_be_overruled(target, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, total=1000))
    with pytest.raises(ForerunError, match="FORERUN_FREE_MEMORY"):
        Engine(target)
    monkeypatch.setenv("FORERUN_FREE_MEMORY", "1GB")
    assert Engine(target).generate("a", Sampling(max_tokens=3, min_tokens=3)).token_ids


def test_macos_counts_memory_that_it_can_reclaim_and_only_performance_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3e9, total=64e9, wired=4e9))
    assert 35e9 < free_memory(tmp_path) < 45e9
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: b"8\n")
    assert default_threads(tmp_path) == 8

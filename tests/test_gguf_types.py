"""The kernels of each quantised GGUF type, against the gguf library's dequantiser."""

import shutil
from itertools import product

import gguf
import numpy as np
import pytest
from engines import load_target
from tiny import chain_logits, reference, reference_logits
from tiny_gguf import QUANTISED_TYPES, Type, quantised, write_gguf

from forerun import ForerunError, _core
from forerun.backends.native.codebooks import load_codebook

CHANNELS = 37  # more than a panel
INPUTS = 1280  # more than a stretch
TOKENS = list(range(0, 250, 7))
WIDE = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.05}

each_type = pytest.mark.parametrize("kind", QUANTISED_TYPES, ids=lambda kind: kind.name)


@pytest.fixture(autouse=True)
def _best_instruction_set_afterwards():
    yield
    _core.use_instruction_set(_core.instruction_sets()[0])


def format_of(kind):
    return _core.Format[_core.STORED_TYPES[kind.name.lower()]]


def random_rows(kind, channels=CHANNELS):
    rng = np.random.default_rng(0)
    return quantised(rng.normal(size=(channels, INPUTS)).astype(np.float32), kind, rng)


def packed(rows, kind, flat=True):
    """Packs in two pieces, neither of which ends with a panel."""
    stored, shape = format_of(kind), (len(rows), INPUTS)
    load_codebook(stored)
    matrix = _core.Matrix(_core.Arena(_core.Matrix.bytes_for(stored, *shape)), 0, stored, *shape, flat)
    matrix.pack(0, rows[:3].reshape(-1), stored)
    matrix.pack(3, rows[3:].reshape(-1), stored)
    return matrix


def multiply(matrix, inputs, threads=1):
    graph = _core.Graph(_core.Pool(threads), None)
    columns = _core.Columns(graph.buffer(INPUTS), 0, INPUTS)
    graph.input(columns)
    graph.output_logits(matrix, columns, 1, 0)
    rows = len(inputs)
    logits, *_ = graph.run([([], 0, [-1] * rows, [0] * rows, rows, 0, 0)], [inputs.reshape(-1)])
    return logits[:, : matrix.channels]


def exact_inputs(rows):
    """Rounding to bytes keeps these. The first two rows are at its limits, where a narrow sum would overflow."""
    rng = np.random.default_rng(1)
    levels = rng.integers(-127, 128, (rows, INPUTS // 32, 32))
    levels[:, :, 5] = 127
    levels[0] = 127
    levels[1] = -127
    return np.float32(levels * 2.0 ** rng.integers(-8, -5, (rows, INPUTS // 32, 1))).reshape(rows, INPUTS)


def assert_is_the_product(found, inputs, weights):
    error = np.abs(found - np.float64(inputs) @ weights.T)
    assert (error <= 2e-6 * np.abs(np.float64(inputs)) @ np.abs(weights.T)).all()


@each_type
def test_every_weight_is_read_as_the_library_reads_it(kind):
    rows = random_rows(kind)
    for flat, name in product([False, True], _core.instruction_sets()):
        _core.use_instruction_set(name)
        matrix = packed(rows, kind, flat)
        np.testing.assert_array_equal([matrix.unpack(row) for row in range(CHANNELS)], gguf.dequantize(rows, kind))


@pytest.mark.parametrize("kind", [Type.MXFP4, Type.NVFP4], ids=lambda kind: kind.name)
def test_every_8_bit_scale_is_read(kind):
    blocks = random_rows(kind).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    blocks[:, 0] = np.arange(len(blocks)) % 256
    rows = blocks.reshape(CHANNELS, -1)
    matrix = packed(rows, kind)
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(rows, kind)
    np.testing.assert_array_equal([matrix.unpack(row) for row in range(CHANNELS)], expected)


@each_type
def test_a_product_is_right_and_has_the_same_bits_however_it_is_run(kind):
    rows, inputs = random_rows(kind), exact_inputs(41)
    expected = multiply(packed(rows, kind), inputs)
    assert_is_the_product(expected, inputs, gguf.dequantize(rows, kind))
    for flat, name in product([False, True], _core.instruction_sets()):
        _core.use_instruction_set(name)
        matrix = packed(rows, kind, flat)
        for count in (*range(1, 14), 41):
            assert multiply(matrix, inputs[:count], threads=1 + count % 2).tobytes() == expected[:count].tobytes()


@each_type
def test_the_largest_levels_do_not_overflow(kind):
    """A row that repeats one byte has blocks whose levels are all alike, and some such rows have the largest."""
    rows = np.repeat(np.arange(256, dtype=np.uint8)[:, None], random_rows(kind, 1).size, axis=1)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(rows, kind)
    usable = (np.abs(weights) < 1e30).all(axis=1) & (np.abs(weights).max(axis=1) > 1e-30)
    matrix, inputs = packed(rows[usable], kind), exact_inputs(9)
    for count in (1, 2, 9):
        assert_is_the_product(multiply(matrix, inputs[:count]), inputs[:count], weights[usable])


@each_type
@pytest.mark.parametrize("shape", [(32, 256), (256, 1024), (512, 2048), (4096, 4096)])
def test_a_matrix_takes_about_its_size_in_the_file(kind, shape):
    weights_in_a_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored_bytes = shape[0] * shape[1] // weights_in_a_block * block_bytes
    assert stored_bytes <= _core.Matrix.bytes_for(format_of(kind), *shape) < 1.1 * stored_bytes


@pytest.mark.parametrize("kinds", [QUANTISED_TYPES[:10], QUANTISED_TYPES[10:]], ids=["plain", "tables and grids"])
def test_types_run_mixed_in_a_file(tiny, tmp_path, kinds):
    plain = shutil.copytree(tiny(**WIDE), tmp_path / "plain")
    path = write_gguf(tiny(**WIDE), tmp_path / "model.gguf", kinds, plain)
    backend, expected = load_target(path), reference_logits(reference(plain), TOKENS)
    assert np.linalg.norm(chain_logits(backend, TOKENS) - expected) < 0.06 * np.linalg.norm(expected)
    assert backend.weight_bytes < 1.15 * path.stat().st_size


def test_a_type_without_kernels_is_refused_by_name_and_can_be_requantised(tiny, tmp_path):
    plain = shutil.copytree(tiny(**WIDE), tmp_path / "plain")
    path = write_gguf(tiny(**WIDE), tmp_path / "model.gguf", [Type.Q8_0, Type.TQ2_0], plain)
    with pytest.raises(ForerunError, match="type TQ2_0: try weights q8"):
        load_target(path)
    logits, expected = chain_logits(load_target(path, weights="q8"), TOKENS), reference_logits(reference(plain), TOKENS)
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [([8] * 100, "size"), ([44] * 2048, "do not fit"), (np.arange(2048) % 9, "do not fit")],
    ids=["short", "too large", "too many levels"],
)
def test_a_codebook_that_the_kernels_cannot_hold_is_refused(values, complaint):
    with pytest.raises(ValueError, match=complaint):
        _core.set_codebook(_core.Format.iq2_xxs, np.int8(values))

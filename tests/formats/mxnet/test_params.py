import contextlib
import struct

import ml_dtypes  # noqa: F401  (It teaches NumPy the name bfloat16.)
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import graphtap as gt
from graphtap.formats.mxnet.params import parse_params
from harness.mxnet_files import MIXED, TYPES, V1, V2, V3, dense, params, shape, sparse
from harness.onnx_models import randn

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@seeded
@given(
    st.dictionaries(st.text(max_size=8), arrays.array_shapes(max_dims=4, max_side=3), max_size=4),
    st.sampled_from(TYPES.split()),
    st.sampled_from([None, V1, V2, V3]),
    st.sampled_from(["arg:", "aux:"]),
)
def test_every_version_and_type_is_read(shapes, dtype, magic, prefix):
    saved = {name: abs(9 * randn(*sizes)).astype(dtype) for name, sizes in shapes.items()}
    found = parse_params(params({prefix + n: dense(a, magic) for n, a in saved.items()}), "file")
    assert list(found) == list(saved)
    for name, array in saved.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()


@seeded
@given(
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=2, max_dims=2),
        elements=st.sampled_from([0, 0, 1, -2]),
    )
)
def test_sparse_arrays_become_dense(matrix):
    (used,), (rows, columns) = matrix.any(1).nonzero(), matrix.nonzero()
    starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
    records = {
        "rows": sparse(matrix.shape, matrix[used], used),
        "csr": sparse(matrix.shape, matrix[rows, columns], starts, columns),
    }
    found = parse_params(params(records), "file")
    assert_array_equal([found["rows"], found["csr"]], [matrix, matrix])


def test_an_array_that_never_had_a_shape_is_left_out():
    records = {"none": struct.pack("<Iii", V2, 0, 0), "scalar": dense(np.float32(2), V3)}
    assert parse_params(params(records), "file") == {"scalar": 2}


def test_every_truncation_is_an_error():
    for end in range(len(MIXED)):
        with pytest.raises(gt.ModelError, match=r"^file "):
            parse_params(MIXED[:end], "file")


def declaring(sizes, dtype=0):
    return struct.pack("<Ii", V2, 0) + shape(sizes) + struct.pack("<iii", 1, 0, dtype) + bytes(16)


ONE = np.float32([[1]])
CORRUPT = {
    "not an MXNet .params file": b"PK\x03\x04" + bytes(40),
    "more than it can hold": struct.pack("<QQQ", 0x112, 0, 2**60),
    r"\[1000000, 1000000\] needs 4.0 TB": params({"w": declaring((10**6, 10**6))}),
    r"declares the shape \[-1\]": params({"w": declaring((-1,))}),
    r"declares the shape \[0, ": params({"w": declaring((0, 2**62))}),
    "unknown type 99": params({"w": declaring((1,), 99)}),
    "2147483647 axes": params({"w": struct.pack("<Iii", V2, 0, 2**31 - 1)}),
    "a name needs": params({"w": ONE})[:-9] + struct.pack("<Q", 2**50),
    "need a name each": params({"w": ONE})[:-17] + bytes(8),
    "rows of a sparse array": params({"w": sparse((2, 1), ONE, [2])}),
    "indices of a CSR array": params({"w": sparse((1, 1), ONE[0], [0, 1], [-1])}),
    "sparse array declares 4.3 GB": params({"w": sparse((2**30, 1), ONE, [0])}),
}


@pytest.mark.parametrize("words", CORRUPT)
def test_corruption_is_named(words):
    with pytest.raises(gt.GraphtapError, match=words):
        parse_params(CORRUPT[words], "file")


@settings(seeded, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(MIXED) - 1), st.integers(0, 255)), max_size=4))
def test_changed_bytes_give_arrays_or_an_error(changes):
    content = bytearray(MIXED)
    for place, byte in changes:
        content[place] = byte
    with contextlib.suppress(gt.GraphtapError):
        found = parse_params(bytes(content), "file")
        assert all(isinstance(array, np.ndarray) for array in found.values())

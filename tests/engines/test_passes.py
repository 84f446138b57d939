"""`max_memory` gives what one pass gives."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.support.memory import as_bytes
from harness.onnx_models import CNN, parse, randn, relative_error


def passes(result):
    note = next((note for note in result.notes if "passes" in note), "took 1 passes")
    return int(note.partition("took ")[2].split()[0])


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        assert relative_error(found[name], value) < 1e-5, name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outputs": False, "select": "block*"},
        {"grad": gt.CrossEntropy(), "grad_parameters": "*"},
        {"grad": gt.CrossEntropy(), "patch": {"relu1": gt.ZeroChannels([1, 2])}},
    ],
)
def test_several_passes_give_what_one_gives(options):
    x, labels = randn(4, 3, 32, 32), [1, 2, 3, 4] if "grad" in options else None
    whole = gt.extract(CNN, x, labels=labels, **options)
    split = gt.extract(CNN, x, labels=labels, max_memory="100kB", **options)
    assert passes(split) > 1
    for section in ("values", "grads", "outputs"):
        assert_same(getattr(split, section), getattr(whole, section))
    assert_same(split.backward_input.deep.get_dict(), whole.backward_input.deep.get_dict())
    assert (split.loss is None) == (labels is None)
    if labels:
        np.testing.assert_allclose(split.loss, whole.loss, rtol=1e-5)


def test_the_passes_follow_each_calls_size():
    tap = gt.load(CNN).tap("op:Relu", max_memory=3 * 8 * 16 * 16 * 4)
    assert [passes(tap(randn(n, 3, 32, 32))) for n in (1, 3, 1)] == [1, 3, 1]
    assert any("alone needs 32.8 kB" in note for note in tap(randn(4, 3, 32, 32)).notes)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_parked_tensors_are_saved_and_stay_readable(suffix, tmp_path):
    x = randn(4, 3, 32, 32)
    split = gt.extract(CNN, x, max_memory="50kB")
    split.save(tmp_path / f"r{suffix}")
    assert_same(gt.open(tmp_path / f"r{suffix}").values, gt.extract(CNN, x).values)
    np.testing.assert_array_equal(split.values["image"], x)


def test_all_passes_draw_the_same_random_numbers():
    model = parse("""g (float[N] x) => (float[N] y) {
        noise = RandomNormalLike(x)
        other = RandomNormalLike(noise)
        y = Sub(noise, other)
    }""")
    tap = gt.load(model).tap(max_memory=8000)
    first, second = (tap(np.zeros(2000, "f4")).values for _ in range(2))
    np.testing.assert_array_equal(first["y"], first["noise"] - first["other"])
    assert first["y"].std() > 1
    assert not np.array_equal(first["y"], second["y"])


def test_sizes_that_depend_on_the_data_are_counted_first():
    model = parse("""g (float[N] x, int64 n) => (float[M] y) {
        zero = Constant<value_float = 0.0>()
        keep = Greater(x, zero)
        kept = Compress(x, keep)
        go = Cast<to = 9>(n)
        y = Loop(n, go, kept) <body = b (int64 i, bool c, float[M] h) => (bool d, float[M] next) {
            d = Identity(c)
            next = Add(h, h)
        }>
    }""")
    x = np.arange(-1000, 2001, dtype="f4")
    result = gt.extract(model, {"x": x, "n": 3}, ["kept", "next", "y"], max_memory=24000)
    assert passes(result) == 3
    np.testing.assert_array_equal(result.values["next"], np.outer([2, 4, 8], x[x > 0]))


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("500MB", 5 * 10**8),
        ("1.5 GiB", 3 * 2**29),
        ("2g", 2 * 10**9),
    ],
)
def test_amounts_of_memory(given, size):
    assert as_bytes(given) == size


@pytest.mark.parametrize("given", ["lots", "", "0MB", -5, "1 PB", float("nan")])
def test_other_amounts_are_refused(given):
    with pytest.raises(gt.InputError, match="amount of memory"):
        gt.load(CNN).tap(max_memory=given)


def test_strings_of_a_size_that_only_a_run_tells_are_split_too():
    model = parse("g (string[N] x) => (string[?] y) { y = Unique (x) }")
    result = gt.extract(model, np.array(["b", "a", "b"], object), max_memory=1)
    assert passes(result) == 2
    assert list(result.values["y"]) == ["a", "b"]

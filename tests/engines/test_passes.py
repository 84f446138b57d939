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


STEER = gt.placeholder("steer", (8, 1, 1))


def cam(m):
    return (gt.grad(m["logits"][:, 3], m["relu1"]) * m["relu1"]).sum(axis=1)


EXPRESSIONS = {
    "names": lambda m: {"select": {"a": m["relu1"] * 2, "b": "relu1", "logits": m["image"] + 1}},
    "objective": lambda m: {"select": ["*", m["relu1"] ** 2], "grad": (m["relu1"] ** 2).mean()},
    "gradient": lambda m: {"select": [cam(m), gt.grad(m["logits"] ** 2, m["image"]), "relu1"]},
    "penalty": lambda m: {"grad": cam(m) ** 2, "grad_parameters": "*"},
    "patch": lambda m: {
        "select": [STEER, "*"],
        "patch": {"relu1": lambda h: h + STEER},
        "grad": "logits",
    },
    "some reduced": lambda m: {"reduce": {"op:Relu": "mean", "logits": "norm"}, "grad": "logits"},
    "functions": lambda m: {"reduce": lambda t: np.abs(t) + 1, "grad": "logits"},
    "sizes that data decide": lambda m: {
        "select": {"a": "relu1", "b": m["image"][m["image"] > 0], "c": "image"},
        "reduce": {"a": lambda t: t[t > 0]},
    },
}


def call(options, **more):
    model = gt.load(CNN)
    on_device = more.pop("keep_on_device", False)
    tap = model.tap(**options(model), **more)
    arrays = {"image": randn(4, 3, 32, 32), "steer": randn(8, 1, 1)}
    return tap({name: arrays[name] for name in tap.inputs}, keep_on_device=on_device)


@pytest.mark.parametrize("options", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_expressions_in_several_passes_give_what_one_gives(options):
    whole, split = call(options), call(options, max_memory="50kB")
    assert passes(split) > 1
    for section in ("values", "grads", "outputs"):
        assert_same(getattr(split, section), getattr(whole, section))
    assert_same(split.backward_input.deep.get_dict(), whole.backward_input.deep.get_dict())


@pytest.mark.parametrize("options", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_expressions_stay_on_the_device_if_they_fit(options):
    whole, kept = call(options), call(options, max_memory="1GB", keep_on_device=True)
    for section in ("values", "grads", "outputs"):
        held = getattr(kept, section)
        assert not any(isinstance(x, np.ndarray) for x in held.values())
        assert_same({name: np.asarray(x) for name, x in held.items()}, getattr(whole, section))


def test_gradients_per_sample_count_once_for_each_sample():
    def options(model):
        return {"reduce": "mean", "grad": "logits", "grad_parameters": "*", "per_sample": True}

    weights = sum(weight.nbytes for weight in gt.load(CNN).parameters.get_list())
    split = call(options, max_memory=2 * weights)
    assert passes(split) > 1
    assert_same(split.grads, call(options).grads)


def test_a_function_counts_as_the_size_of_its_result():
    pooled = call(lambda m: {"select": "op:Relu", "reduce": np.sum}, max_memory="1kB")
    assert passes(pooled) == 1


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_an_input_that_stays_on_the_device_has_its_own_memory(shape):
    sizes = ",".join(map(str, shape))
    model = parse(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = Neg(x) }}".replace("[]", ""))
    x = np.ones(shape, np.float32)
    kept = gt.extract(model, x, keep_on_device=True).values["x"]
    x[...] = 2
    np.testing.assert_array_equal(np.asarray(kept), np.ones(shape))

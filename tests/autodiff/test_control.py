"""Gradients through branches, loops, sequences and optionals, and at the tensors inside them."""

import numpy as np
import pytest

import graphtap as gt
from harness.finite_differences import check_model
from harness.onnx_models import parse, randn, run_plain

VARIANTS = [(np.float32, "static", False), (np.float32, "unknown", False)]
X, W = randn(3, 2), randn(3, 2, seed=1)

BRANCH = """g (float[3,2] x, float[3,2] w, bool c) => (float[] y, float[] z) {
  y, z = If (c) <
    then_branch = a () => (float[] p, float[] q) { t = Mul(x, w) p = Tanh(t) q = Identity(x) },
    else_branch = b () => (float[] r, float[] s) <float[2] k = {2, 3}> {
      u = Mul(x, k) r = Sin(u) s = Identity(k) }>
}"""
RECURRENCE = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y, float[] ys) {
  y, ys = Loop (n, , x) <body = b (int64 i, bool go, float[] h)
    => (bool on, float[] new, float[] o) {
    on = Identity(go)  f = Cast<to=1>(i)  m = Mul(h, w)  a = Add(m, f)  new = Sin(a)
    o = Mul(new, h)
  }>
}"""
EARLY_EXIT = """g (float[3,2] x, float[3,2] w) => (float[] y) <bool yes = {1}, float top = {30}> {
  y = Loop (, yes, x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
    e = Exp(w)  a = Mul(h, e)  new = Add(a, x)  s = ReduceL1<keepdims=0>(new)  on = Less(s, top)
  }>
}"""
GROWING = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) {
  y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
    on = Identity(go)  t = Tanh(h)  new = Concat<axis=0>(t, w)
  }>
}"""
# The gradient reaches the first state only by way of the second, an iteration later.
SWAPPING = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) {
  unused, y = Loop (n, , x, w) <body = b (int64 i, bool go, float[] p, float[] q)
    => (bool on, float[] r, float[] s) { on = Identity(go)  r = Sin(q)  s = Mul(p, p) }>
}"""
OVERWRITING = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) {
  y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
    on = Identity(go)  new = Sin(w) }>
}"""
NESTED = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) <int64 two = {2}> {
  y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
    on = Identity(go)  rest = Mod(i, two)  odd = Cast<to=9>(rest)
    new = If (odd) <
      then_branch = t () => (float[] looped) {
        looped = Loop (i, , h) <body = c (int64 j, bool more, float[] v) => (bool k, float[] s) {
          k = Identity(more)  m = Mul(v, w)  s = Sin(m) }> },
      else_branch = e () => (float[] added) { added = Add(h, x) }>
  }>
}"""
APPENDING = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) <int64 last = {-1}> {
  first = SequenceConstruct(x)
  all = Loop (n, , first) <body = b (int64 i, bool go, seq(float[]) s)
    => (bool on, seq(float[]) t) {
    on = Identity(go)  h = SequenceAt(s, last)  m = Mul(h, w)  v = Sin(m)  t = SequenceInsert(s, v)
  }>
  y = ConcatFromSequence<axis=-1>(all)
}"""
SCAN = """g (float[3,2] x, float[3,2] w) => (float[] y, float[] ys) <float[3] h0 = {1, 2, 3}> {
  y, ys = Scan (h0, x, w) <num_scan_inputs=2, scan_input_axes=[1, -1], scan_input_directions=[0, 1],
    scan_output_axes=[%d], scan_output_directions=[1],
    body = b (float[] h, float[] p, float[] q) => (float[] new, float[] o) {
      m = Mul(h, p)  new = Sin(m)  o = Mul(new, q) }>
}"""
MAP = """g (float[3,2] x, float[3,2] w) => (float[] y) <int64[2] sizes = {1, 2}> {
  parts = SplitToSequence(x, sizes)  k = ReduceSum(w)
  mapped = SequenceMap (parts, k) <body = b (float[] p, float[] q) => (float[] r) {
    m = Mul(p, q)  r = Sin(m) }>
  y = ConcatFromSequence<axis=0>(mapped)
}"""
EDITING = """g (float[3,2] x, float[3,2] w) => (float[] y, float[] z)
  <int32 a = {-2}, int64 b = {0}> {
  rows = SplitToSequence<keepdims=0>(x)  v = SequenceAt(rows, a)  u = Sin(v)
  longer = SequenceInsert(rows, u, a)  fewer = SequenceErase(longer, b)
  least = SequenceErase(fewer)
  y = ConcatFromSequence<axis=-1, new_axis=1>(least)
  columns = SplitToSequence<axis=1>(w)  z = SequenceAt(columns, b)
}"""
OPTIONAL = """g (float[3,2] x, float[3,2] w, bool c) => (float[] y) {
  o = If (c) <
    then_branch = a () => (optional(float[]) p) { t = Sin(x)  p = Optional(t) },
    else_branch = b () => (optional(float[]) q) { q = Optional<type = float[]>() }>
  has = OptionalHasElement(o)
  y = If (has) <
    then_branch = d () => (float[] r) {
      u = OptionalGetElement(o)  v = OptionalGetElement(o)  r = Mul(u, v) },
    else_branch = e () => (float[] s) { s = Mul(x, w) }>
}"""
LOOKING_UP = """g (float[3,2] x, float[3,2] w, int64 n) => (float[] y) <int64[2] k = {0, -1}> {
  y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
    on = Identity(go)  row = Gather(x, i)  columns = Gather<axis=-1>(w, k)
    m = Mul(h, row)  a = Add(m, columns)  s = Sin(a)  new = Mul(s, w) }>
}"""
CASES = {
    "looking up": (LOOKING_UP, {"n": 3}),
    "looking up, no trips": (LOOKING_UP, {"n": 0}),
    "then": (BRANCH, {"c": True}),
    "else": (BRANCH, {"c": False}),
    "recurrence": (RECURRENCE, {"n": 3}),
    "early exit": (EARLY_EXIT, {}),
    "growing": (GROWING, {"n": 3}),
    "growing, no trips": (GROWING, {"n": 0}),
    "swapping": (SWAPPING, {"n": 3}),
    "overwriting": (OVERWRITING, {"n": 2}),
    "overwriting, no trips": (OVERWRITING, {"n": 0}),
    "nested": (NESTED, {"n": 4}),
    "appending": (APPENDING, {"n": 3}),
    "scan": (SCAN % 1, {}),
    "scan, last axis": (SCAN % -1, {}),
    "map": (MAP, {}),
    "editing": (EDITING, {}),
    "optional": (OPTIONAL, {"c": True}),
    "empty optional": (OPTIONAL, {"c": False}),
}


def feeds(**settings):
    return {"x": X, "w": W} | {name: np.array(value) for name, value in settings.items()}


def layout(value):
    if isinstance(value, list):
        return [layout(item) for item in value]
    return None if value is None else value.shape


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_differences(case):
    text, settings = CASES[case]
    check_model(parse(text), feeds(**settings), variants=VARIANTS)


@pytest.mark.parametrize("case", CASES)
def test_every_inner_gradient_has_the_layout_of_its_value(case):
    text, settings = CASES[case]
    result = gt.extract(parse(text), feeds(**settings), grad="y")
    floats = {k for k, v in result.values.items() if getattr(v, "dtype", np.dtype("f")).kind == "f"}
    assert set(result.grads) <= floats and {"x", "w", "y"} <= set(result.grads)
    assert all(name in result.grads for name in floats if hasattr(result.values[name], "dtype"))
    for name, grad in result.grads.items():
        assert layout(grad) == layout(result.values[name]), name
    np.testing.assert_allclose(result.outputs["y"], run_plain(parse(text), feeds(**settings))["y"])


def test_gradients_in_nested_bodies_match_pytorch():
    torch = pytest.importorskip("torch")
    x, w = torch.tensor(X, requires_grad=True), torch.tensor(W)
    h, products, news = x, [], []
    for i in range(4):
        products.append([] if i % 2 else None)
        for _ in range(i if i % 2 else 0):
            products[-1].append(h * w)
            h = products[-1][-1].sin()
        news.append(h := h if i % 2 else h + x)
    grads = gt.extract(parse(NESTED), feeds(n=4), grad="y").grads

    def expected(tensors):
        return np.stack(torch.autograd.grad(h.sum(), tensors, retain_graph=True))

    np.testing.assert_allclose(grads["new"], expected(news), atol=1e-6)
    assert grads["m"][0] is None and grads["m"][2] is None
    for i in (1, 3):
        np.testing.assert_allclose(grads["m"][i], expected(products[i]), atol=1e-6)


def test_a_layer_in_a_body_sends_back_only_its_own_part():
    model = parse(RECURRENCE)
    nodes = model.graph.node[0].attribute[0].g.node
    for node, layer in zip(nodes, ["go", "time", "scale", "add", "act", "gate"], strict=True):
        node.name = f"/cell/{layer}/{node.op_type}"
    result = gt.extract(model, feeds(n=3), grad="ys")
    scale = result.backward_input["cell.scale"].get_value()[0]
    gate = result.backward_input["cell.gate"].get_value()
    assert any(np.allclose(part, result.values["new"], atol=1e-6) for part in gate)
    np.testing.assert_allclose(scale, result.grads["m"] * W, atol=1e-6)


@pytest.mark.parametrize("select", [None, "x"])
@pytest.mark.parametrize(
    "held", ["<float[2] k = {2, 3}> {", "{ k = Constant<value=float[2] {2, 3}>()"]
)
def test_a_weight_of_a_body_has_one_gradient_for_all_iterations(held, select):
    model = parse(f"""g (float[3,2] x, int64 n) => (float[] y) {{
      y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {held}
        on = Identity(go)  new = Mul(h, k) }}> }}""")
    result = gt.extract(model, {"x": X, "n": 3}, select=select, grad="y", grad_parameters="*")
    np.testing.assert_allclose(result.grads["k"], 3 * np.array([4, 9]) * X.sum(0), rtol=1e-5)


def test_a_loop_that_is_off_the_path_has_zeros_inside():
    result = gt.extract(parse(APPENDING), feeds(n=2), grad="x")
    np.testing.assert_array_equal(result.grads["m"], np.zeros((2, 3, 2)))
    np.testing.assert_array_equal(result.grads["all"], np.zeros((3, 3, 2)))


def test_a_body_that_draws_numbers_is_refused_until_they_are_fixed():
    model = gt.load(
        parse("""g (float[3,2] x, int64 n) => (float[] y) {
      y = Loop (n, , x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
        on = Identity(go)  noise = RandomNormalLike(h)  new = Mul(h, noise) }> }""")
    )
    with pytest.raises(gt.GradientError, match=r"RandomNormalLike.*patch=\{'noise'"):
        model.tap("x", grad="y")
    result = model.tap("x", grad="y", patch={"noise": W})({"x": X, "n": 2})
    np.testing.assert_allclose(result.grads["x"], W * W, rtol=1e-6)


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_the_batched_scan_of_opset_8(lengths):
    model = parse(
        f"""g (float[2,2] h0, float[2,3,2] x) => (float[] y, float[] ys)
      <int64[2] lengths = {{2, 3}}> {{
      last, ys = Scan ("{lengths}", h0, x) <num_scan_inputs=1, directions=[1],
        body = b (float[2] h, float[2] p) => (float[2] new, float[2] o) {{
          m = Mul(h, p)  new = Tanh(m)  o = Add(new, p) }}>
      y = Tanh(last) }}""",
        opset=8,
    )
    given = {"h0": randn(2, 2), "x": randn(2, 3, 2, seed=1)}
    check_model(model, given, variants=VARIANTS[:1])
    result = gt.extract(model, given, grad="y")
    np.testing.assert_allclose(result.outputs["ys"], run_plain(model, given)["ys"], rtol=1e-6)
    assert layout(result.grads["m"]) == layout(result.values["m"])


@pytest.mark.parametrize("case", ["nested", "growing", "scan"])
def test_a_saved_tap_of_a_loop_runs_in_plain_onnx_runtime(case, tmp_path):
    text, settings = CASES[case]
    tap = gt.load(parse(text)).tap("x", grad="y")
    tap.save(tmp_path / "tapped.onnx")
    found = run_plain(tmp_path / "tapped.onnx", feeds(**settings))["grad:x"]
    np.testing.assert_allclose(found, tap(feeds(**settings)).grads["x"], rtol=1e-6)


def test_gradients_in_a_body_are_reduced_like_its_values():
    whole = gt.extract(parse(RECURRENCE), feeds(n=3), grad="y").grads["m"]
    reduced = gt.extract(parse(RECURRENCE), feeds(n=3), grad="y", reduce="norm").grads["m"]
    np.testing.assert_allclose(reduced, np.abs(whole), rtol=1e-6)

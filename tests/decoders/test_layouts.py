"""Every layout gives transformers' numbers. They share one test, since each export takes time."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import graphtap as gt
from harness.onnx_models import randn
from tests.decoders.conftest import LAYOUTS, ids_of

PROMPTS = ["a b c d e", "z", "q r"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), atol=2e-5, rtol=1e-4)


def check_generation(own):
    tap, prompt = own.model.tap(["hidden_states", "attentions"]), ids_of(PROMPTS[0])
    made = tap.generate(PROMPTS[0], 6, stop=())
    assert made.tokens.tolist() == own.greedy(prompt, 6)
    expected = own.expected([*prompt, *made.tokens[:-1]])
    assert_close(made.logits, expected.logits[0, -6:])
    for index, step in enumerate(made.steps):
        end = len(prompt) + index
        assert list(step.outputs) == [next(iter(own.model.outputs))]
        for layer, hidden in enumerate(expected.hidden_states):
            found = step.values[f"hidden_states.{layer}"]
            assert_close(found, hidden[:, end - found.shape[1] : end])
        for layer, maps in enumerate(expected.attentions):
            found = step.values[f"attentions.{layer}"]
            assert_close(found, maps[:, :, end - found.shape[2] : end, :end])


def check_batches(own):
    tap = own.model.tap("hidden_states.1", reduce="last")
    made, called = tap.generate(PROMPTS, 4, stop=()), tap(PROMPTS)
    for row, prompt in enumerate(map(ids_of, PROMPTS)):
        assert made.tokens[row].tolist() == own.greedy(prompt, 4)
        hidden = own.expected([*prompt, *made.tokens[row][:-1]]).hidden_states[1][0, -4:]
        assert_close([step.values["hidden_states.1"][row] for step in made.steps], hidden)
        assert_close(called.values["hidden_states.1"][row], hidden[0])
    tap = own.model.tap("attentions.1", reduce="mean")
    padded, alone = (tap.generate(prompt, 3, stop=()).steps for prompt in (PROMPTS, PROMPTS[1:2]))
    for a, b in zip(padded, alone, strict=True):
        assert_close(a.values["attentions.1"][1], b.values["attentions.1"][0])


def check_steering(own):
    vector, body = randn(24) * 3, own.reference.base_model
    steer = gt.placeholder("steer", (24,))
    tap = own.model.tap([], patch={"hidden_states.1": lambda h: h + steer})
    made = tap.generate("a b", 4, stop=(), inputs={"steer": vector})
    plain = own.expected([*ids_of("a b"), *made.tokens[:-1]]).logits[0, -4:]
    first = (body.layers if hasattr(body, "layers") else body.h)[0]
    with first.register_forward_hook(lambda _, x, y: y + torch.tensor(vector)):
        assert_close(made.logits, own.expected([*ids_of("a b"), *made.tokens[:-1]]).logits[0, -4:])
    assert np.abs(made.logits - plain.numpy()).max() > 0.1


def check_gradients(own):
    """A step's gradient is that of the whole text, at the step's own tokens."""
    tap = own.model.tap(["hidden_states", "attentions"], grad=gt.CrossEntropy())
    made = tap.generate("a b c", force="d e")
    embedded = own.reference.get_input_embeddings()(torch.tensor([ids_of("a b c d")]))
    wanted = {"output_hidden_states": True, "output_attentions": True}
    result = own.reference(inputs_embeds=embedded.requires_grad_(), **wanted)
    loss = -result.logits[0, -1].log_softmax(-1)[ids_of("e")[0]]
    *hidden, maps = torch.autograd.grad(loss, [*result.hidden_states, result.attentions[1]])
    step = made.steps[1]
    assert_close(step.loss.sum(), loss.detach())
    for layer, grad in enumerate(hidden):
        assert_close(step.grads[f"hidden_states.{layer}"][0, -1], grad[0, -1])
    assert_close(step.grads["attentions.1"][0, :, -1], maps[0, :, -1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_hidden_states_attentions_steering_and_gradients(exported, layout):
    for check in (check_generation, check_batches, check_steering, check_gradients):
        check(exported(layout))


@pytest.mark.parametrize("layout", ["genai", "optimum", "merged"])
def test_a_call_fills_in_what_follows_from_the_tokens(exported, layout):
    own, ids = exported(layout), ids_of("a b c d")
    expected = own.expected(ids)
    for tap in (own.model.tap([]), own.model.tap("hidden_states.1")):
        for given in ("a b c d", ids, np.array([ids]), {"input_ids": [ids]}):
            assert_close(tap(given).outputs["logits"], expected.logits)
        start = tap({"input_ids": [ids[:3]]}).outputs
        past = {n.replace("present", "past_key_values"): x for n, x in start.items() if "." in n}
        assert_close(
            tap({"input_ids": [ids[3:]], **past}).outputs["logits"], expected.logits[:, 3:]
        )


def test_caches_of_a_sliding_window(exported):
    own = exported("windowed")
    for check in (check_generation, check_steering, check_gradients):
        check(own)
    tap = own.model.tap("attentions.0")
    assert_close(tap("a b c d").outputs["logits"], own.expected(ids_of("a b c d")).logits)
    assert gt.diff(own.model, own.model, "a b c d", generate=2).match
    for run in (tap, tap.generate):
        with pytest.raises(gt.InputError, match="takes no padded prompts"):
            run(PROMPTS)
    with pytest.raises(gt.InputError, match="only one side keeps its caches as sliding windows"):
        gt.diff(own.model, exported("genai").model, "a")


def test_a_windowed_cache_with_spare_room_is_continued_by_its_mask(exported):
    own, ids = exported("windowed"), ids_of("a b c d e f g h i")
    past = {name: np.zeros((1, 2, 5, 16), np.float32) for name in own.model.inputs if "." in name}
    chunks = [{"input_ids": [ids[:4]], "attention_mask": [[1] * 4]}]
    chunks += [{"input_ids": [[ids[n]]], "attention_mask": [[1] * (n + 1)]} for n in range(4, 9)]
    for tap in (own.model.tap([]), own.model.tap("attentions")):
        found = [step.outputs["logits"] for step in tap.stream(chunks, inputs=past).steps]
        assert_close(np.concatenate(found, 1), own.expected(ids).logits)
    with pytest.raises(gt.InputError, match="do not show how many tokens came before"):
        tap({"input_ids": [[5]], **past})


def test_only_a_batch_is_told_that_activations_are_rounded(genai):
    model = onnx.load(genai.path)
    model.graph.node[-1].output[0] = "wide"
    model.graph.node.extend(
        [
            helper.make_node("DynamicQuantizeLinear", ["wide"], ["q", "scale", "zero"]),
            helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["logits"]),
        ]
    )
    tap = gt.load(model).tap([])
    assert "rounds its activations" in " ".join(tap.generate([[5], [6]], 1).notes)
    assert "rounds its activations" not in " ".join(tap.generate([5], 1).notes)


def test_made_up_caches_are_empty_under_any_names(exported):
    assert "224" not in str(gt.summary(exported("dynamo").model))


def test_positions_follow_a_given_mask(exported):
    own, ids = exported("optimum"), ids_of("a b")
    given = {"input_ids": [[0, 0, *ids]], "attention_mask": [[0, 0, 1, 1]]}
    tap = own.model.tap([])
    assert_close(tap(given).outputs["logits"][:, 2:], own.expected(ids).logits)
    assert tap.generate(given, 3, stop=()).tokens.tolist() == [own.greedy(ids, 3)]


def test_without_position_ids_prompts_are_padded_on_the_right_and_not_continued(exported):
    own = exported("positionless")
    tap = own.model.tap([])
    assert_close(tap(["a b c", "d"]).outputs["logits"][1, :1], own.expected(ids_of("d")).logits[0])
    assert tap.generate(["a b", "c d"], 3, stop=()).tokens[1].tolist() == own.greedy([7, 8], 3)
    with pytest.raises(gt.InputError, match="cannot skip padding"):
        tap.generate(["a b c", "d"])


def test_a_patch_reaches_both_branches_of_a_merged_decoder(exported):
    own = exported("merged")
    tap = own.model.tap([], patch={"model.transformer.h.0.mlp.c_fc": 0.0})
    made = tap.generate("a b", force="c d e")
    layer = own.reference.transformer.h[0].mlp.c_fc
    with layer.register_forward_hook(lambda _, x, y: y * 0):
        assert_close(made.logits, own.expected(ids_of("a b c d")).logits[0, 1:])


def test_a_graph_that_takes_one_token_starts_on_the_graph_beside_it(exported, tmp_path):
    own = exported("merged")
    model = onnx.load(own.path.with_name("decoder_with_past_model.onnx"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, "decoder_with_past_model.onnx")
    tap = gt.load("decoder_with_past_model.onnx").tap("hidden_states")
    with pytest.raises(gt.InputError, match=r"put Optimum's decoder_model\.onnx beside"):
        tap.generate([5, 6, 7])
    onnx.save(onnx.load(own.path.with_name("decoder_model.onnx")), "decoder_model.onnx")
    made = tap.generate([5, 6, 7], 4)
    assert (made.tokens.tolist(), made.text) == (own.greedy([5, 6, 7], 4), None)


@pytest.mark.parametrize("file", ["model", "decoder_model", "decoder_with_past_model"])
def test_a_decoder_reads_an_encoders_output(exported, file):
    own, forced = exported("t5"), ids_of("a b c d")
    ids, mask = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    wanted = {"output_hidden_states": True, "output_attentions": True}
    expected = own.reference(ids, mask, torch.tensor([[0, *forced[:-1]]] * 2), **wanted)
    states = expected.encoder_last_hidden_state
    own.path.with_name("config.json").write_text('{"decoder_start_token_id": 0}')
    tap = gt.load(own.path.with_name(f"{file}.onnx")).tap(["hidden_states", "cross_attentions"])
    given = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    made = tap.generate(inputs=given, force=forced)
    assert_close(made.logits, expected.logits)
    last = made.steps[-1].values
    assert_close(last["hidden_states.2"][:, -1], expected.decoder_hidden_states[2][:, -1])
    assert_close(last["cross_attentions.1"][:, :, -1], expected.cross_attentions[1][:, :, -1])
    unmasked = tap.generate(inputs={"encoder_hidden_states": states[:1]}, force=forced)
    assert_close(unmasked.logits, expected.logits[0])
    with pytest.raises(gt.InputError, match="no value was given for 'encoder_hidden_states'"):
        tap.generate()


def test_reading_hidden_states_changes_no_bit_of_a_fused_model(genai):
    plain, tapped = (genai.model.tap(select)("a b c") for select in ([], "hidden_states"))
    assert np.array_equal(plain.outputs["logits"], tapped.outputs["logits"])


def test_a_tap_with_selectors_can_be_pickled_and_saved(exported, genai):
    tap = exported("merged").model.tap({"h": exported("merged").model["hidden_states.1"] * 2})
    again = pickle.loads(pickle.dumps(tap))
    assert_close(*(t.generate("a", 2).steps[1].values["h"] for t in (again, tap)))
    genai.model.tap("hidden_states.1").save("tapped.onnx")
    saved = gt.load("tapped.onnx").tap([])([5, 6]).outputs["hidden_states.1"]
    assert_close(saved, genai.expected([5, 6]).hidden_states[1])


def test_a_model_that_is_not_causal_is_refused(exported):
    model = onnx.load(exported("uncached").path)
    for node in (node for node in model.graph.node if node.op_type == "LessOrEqual"):
        node.CopyFrom(helper.make_node("GreaterOrEqual", node.input, node.output, node.name))
    with pytest.raises(gt.ModelError, match="not causal"):
        gt.load(model).tap([]).generate([5, 6], 3)

"""Tiny language models of transformers, written in each layout that exporters give a decoder."""

import json
import warnings

import numpy as np
import onnx
import tokenizers
import torch
import transformers
from onnx import helper, numpy_helper

from harness.onnx_models import build

WORDS = ["<pad>", "<end>", "<unk>", "<user>", "<bot>", *"abcdefghijklmnopqrstuvwxyz"]
LAYERS = 2
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
TEMPLATE = (
    "{% for m in messages %}<{{ 'user' if m.role == 'user' else 'bot' }}> {{ m.content }} "
    "{{ eos_token }} {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def _seeded(kind, config):
    """A model whose weights are large enough for each token to depend on all before it."""
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    model.set_attn_implementation("eager")
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.2
    return model


def llama(family="Llama", **settings):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes = {"hidden_size": 24, "intermediate_size": 32, "max_position_embeddings": 48}
    settings |= {"num_hidden_layers": LAYERS, **sizes, **heads, **TOKENS}
    config = getattr(transformers, f"{family}Config")(**settings)
    return _seeded(getattr(transformers, f"{family}ForCausalLM"), config)


def mistral():
    """A Llama that sees three tokens, for which onnxruntime-genai's caches have a fixed size."""
    return llama("Mistral", sliding_window=3)


def gpt2():
    sizes = {"n_embd": 24, "n_head": 3, "n_positions": 48, "tie_word_embeddings": False}
    config = transformers.GPT2Config(n_layer=LAYERS, **sizes, **TOKENS)
    return _seeded(transformers.GPT2LMHeadModel, config)


def t5():
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_heads": 3, "decoder_start_token_id": 0}
    config = transformers.T5Config(num_layers=LAYERS, **sizes, **TOKENS)
    return _seeded(transformers.T5ForConditionalGeneration, config)


def save_tokenizer(folder, words=WORDS, template=TEMPLATE):
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([word for word in words if word.startswith("<")])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")


def write_genai(model, folder):
    """A Llama as onnxruntime-genai's builder writes it, with each residual sum inside a norm."""
    config, nodes, weights = model.config, [], {}
    given = {name: x.detach().numpy() for name, x in model.state_dict().items()}

    def node(scope, op, inputs, outputs=None, **attrs):
        outputs = outputs or [f"{scope}/{op}/output_0"]
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        nodes.append(helper.make_node(op, inputs, outputs, f"{scope}/{op}", domain=domain, **attrs))
        return outputs[0]

    def weight(name, array=None):
        weights[name] = given[name] if array is None else array
        return name

    def linear(scope, x, *paths, outputs=None):
        joined = np.concatenate([given[f"{path}.weight"] for path in paths]).T
        name = weight(f"{scope[1:].replace('/', '.')}.weight", joined)
        return node(scope, "MatMul", [x, name], outputs)

    def norm(scope, path, stream, added, is_last=False):
        """The normalised stream and the stream."""
        scale, eps = weight(f"{path}.weight"), config.rms_norm_eps
        if added is None:
            return node(scope, "SimplifiedLayerNormalization", [stream, scale], epsilon=eps), stream
        outputs = [f"{scope}/output_0", *([] if is_last else ["", "", f"{scope}/output_3"])]
        op = "SkipSimplifiedLayerNormalization"
        return node(scope, op, [stream, added, scale], outputs, epsilon=eps), outputs[-1]

    one, scope = weight("one", np.array([1])), "/model/attn_mask_reformat"
    count = node(scope, "ReduceSum", ["attention_mask", one], keepdims=0)
    lengths = node(f"{scope}/lengths", "Cast", [node(scope, "Sub", [count, one])], to=6)
    shape = node(scope, "Shape", ["attention_mask"])
    total = node(scope, "Gather", [shape, weight("axis", np.array(1))])
    total = node(f"{scope}/total", "Cast", [total], to=6)
    steps = np.arange(config.max_position_embeddings, dtype=np.float32)
    angles = np.outer(steps, model.model.rotary_emb.inv_freq.numpy())
    tables = [weight("cos_cache", np.cos(angles)), weight("sin_cache", np.sin(angles))]
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
    if window := getattr(config, "sliding_window", None):
        heads |= {"local_window_size": window, "sliding_window_cache": 1}
    inputs = {
        "input_ids": (np.int64, ["batch_size", "sequence_length"]),
        "attention_mask": (np.int64, ["batch_size", "total_sequence_length"]),
    }
    table = weight("model.embed_tokens.weight")
    stream, added, outputs = node("/model/embed_tokens", "Gather", [table, "input_ids"]), None, []
    for i in range(config.num_hidden_layers):
        scope, path = f"/model/layers.{i}", f"model.layers.{i}"
        past = [f"past_key_values.{i}.{part}" for part in ("key", "value")]
        present = [f"present.{i}.{part}" for part in ("key", "value")]
        shape = ["batch_size", heads["kv_num_heads"], "past_sequence_length", "kv_cache_dim"]
        inputs, outputs = inputs | dict.fromkeys(past, shape), outputs + present
        x, stream = norm(f"{scope}/input_layernorm", f"{path}.input_layernorm", stream, added)
        x = linear(f"{scope}/attn/qkv_proj", x, *(f"{path}.self_attn.{p}_proj" for p in "qkv"))
        read = [x, "", "", *past, lengths, total, *tables]
        made = [f"{scope}/attn/output_0", *present]
        x = node(f"{scope}/attn", "GroupQueryAttention", read, made, do_rotary=1, **heads)
        added = linear(f"{scope}/attn/o_proj", x, f"{path}.self_attn.o_proj")
        after = "post_attention_layernorm"
        x, stream = norm(f"{scope}/{after}", f"{path}.{after}", stream, added)
        gate, up = (linear(f"{scope}/mlp/{p}", x, f"{path}.mlp.{p}") for p in _MLP_INPUTS)
        act = f"{scope}/mlp/act_fn"
        x = node(
            f"{scope}/mlp", "Mul", [node(act, "Mul", [gate, node(act, "Sigmoid", [gate])]), up]
        )
        added = linear(f"{scope}/mlp/down_proj", x, f"{path}.mlp.down_proj")
    x, _ = norm("/model/norm", "model.norm", stream, added, is_last=True)
    linear("/lm_head", x, "lm_head", outputs=["logits"])
    built = build(nodes, inputs, ["logits", *outputs], weights, 21, com_microsoft=1)
    onnx.save(built, folder / "model.onnx")
    settings = {"eos_token_id": 1, "context_length": config.max_position_embeddings}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}, indent=1) + "\n")


_MLP_INPUTS = ("gate_proj", "up_proj")


class _Flat(torch.nn.Module):
    """A decoder whose inputs and caches are plain tensors, in the order of `names`."""

    def __init__(self, model, names, gives_cache=True):
        super().__init__()
        self.model, self.names, self.gives_cache = model, names, gives_cache

    def forward(self, *arrays):
        given = dict(zip(self.names, arrays, strict=True))
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for name in [name for name in given if name.endswith(".key")]:
            cache = cross if "encoder" in name else own
            cache.update(given.pop(name), given.pop(f"{name[:-3]}value"), int(name.split(".")[1]))
        caches = [own] if cross.layers or "encoder_hidden_states" not in given else [own, cross]
        ids, past = given["input_ids"], own.get_seq_length()
        # The tracer cannot follow transformers' own way to build the causal mask.
        keys = torch.arange(past + ids.shape[1])
        visible = (keys <= keys[past:, None])[None, None]
        if "attention_mask" in given:
            visible = visible & given["attention_mask"].bool()[:, None, None]
        mask = torch.where(visible, 0.0, -1e30)
        if self.model.config.is_encoder_decoder:
            padding = torch.where(given["encoder_attention_mask"].bool(), 0.0, -1e30)
            states = given.get("encoder_hidden_states")
            logits = self.model(
                decoder_input_ids=ids,
                decoder_attention_mask=mask,
                attention_mask=padding[:, None, None],
                encoder_outputs=(
                    padding[..., None].expand(-1, -1, 24) if states is None else states,
                ),
                past_key_values=transformers.EncoderDecoderCache(own, cross),
            ).logits
        else:
            logits = self.model(**given | {"attention_mask": mask}, past_key_values=own).logits
        kept = [x for cache in caches for layer in cache.layers for x in (layer.keys, layer.values)]
        return logits, *(kept if self.gives_cache else [])


def _cache_names(prefix, side=""):
    return [f"{prefix}.{i}.{side}{part}" for i in range(LAYERS) for part in ("key", "value")]


def _example(model, name, past):
    """An input's value, and the names of its dynamic axes."""
    config = model.config
    if name.startswith("past"):
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        length, axis = (7, "encoder_length") if "encoder" in name else (past, "past_length")
        return torch.randn(2, heads, length, size), {0: "batch_size", 2: axis}
    if name == "encoder_hidden_states":
        return torch.randn(2, 7, config.hidden_size), {0: "batch_size", 1: "encoder_length"}
    sizes = {
        "attention_mask": (past + 3, "total_length"),
        "encoder_attention_mask": (7, "encoder_length"),
    }
    length, axis = sizes.get(name, (3, "sequence_length"))
    return torch.ones(2, length, dtype=torch.int64), {0: "batch_size", 1: axis}


def trace(model, path, names, outputs):
    """Export with PyTorch's tracer, under Optimum's names."""
    past = 5 * any(name.startswith("past") for name in names)
    arrays, axes = zip(*(_example(model, name, past) for name in names), strict=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Flat(model, names, bool(outputs)).eval(),
            arrays,
            path,
            dynamo=False,
            opset_version=17,
            input_names=names,
            output_names=["logits", *outputs],
            dynamic_axes=dict(zip(names, axes, strict=True)),
        )


_TEXT = ["input_ids", "attention_mask", "position_ids"]


def write_optimum(model, folder, inputs=_TEXT):
    """One graph that takes a past, which is empty at first."""
    names = [*inputs, *_cache_names("past_key_values")]
    trace(model, folder / "model.onnx", names, _cache_names("present"))


def write_uncached(model, folder):
    trace(model, folder / "model.onnx", _TEXT, [])


def write_dynamo(model, folder):
    """`torch.onnx.export` with no names given, so only the graph shows the caches."""
    names = [*_TEXT[:2], *_cache_names("past_key_values")]
    arrays, axes = zip(*(_example(model, name, 5) for name in names), strict=True)
    shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Flat(model, names).eval(),
            arrays,
            folder / "model.onnx",
            dynamic_shapes=(shapes,),
            external_data=False,
            verbose=False,
        )


def write_merged(model, folder):
    """Optimum's three files: for the prompt, for later steps, and both as the branches of an If."""
    first, later = folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"
    if model.config.is_encoder_decoder:
        inputs, sides = ["input_ids", "encoder_attention_mask"], ["decoder.", "encoder."]
    else:
        inputs, sides = _TEXT, [""]
    present = [name for side in sides for name in _cache_names("present", side)]
    past = [name for side in sides for name in _cache_names("past_key_values", side)]
    trace(model, first, inputs + ["encoder_hidden_states"] * (len(sides) - 1), present)
    trace(model, later, inputs + past, present[: 2 * LAYERS])
    models = [onnx.load(first), onnx.load(later)]
    graphs = [each.graph for each in models]
    for name in present[2 * LAYERS :]:
        # The second branch gives placeholders for the encoder's keys and values.
        empty = numpy_helper.from_array(np.zeros((0, 3, 1, 8), np.float32))
        graphs[1].node.append(helper.make_node("Constant", [], [name], value=empty))
        graphs[1].output.append(helper.make_tensor_value_info(name, 1, None))
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in ("logits", *present)]
    named = {"else_branch": graphs[0], "then_branch": graphs[1]}
    branches = {
        name: helper.make_graph(graph.node, name, [], outputs, graph.initializer)
        for name, graph in named.items()
    }
    declared = {value.name: value for graph in graphs for value in graph.input}
    switch = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    node = helper.make_node("If", [switch.name], ["logits", *present], "optimum::if", **branches)
    graph = helper.make_graph([node], "merged", [*declared.values(), switch], outputs)
    merged = helper.make_model(graph, opset_imports=models[0].opset_import, ir_version=8)
    onnx.save(merged, folder / "model.onnx")

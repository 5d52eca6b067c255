"""Every architecture in transformers' registry at a tiny size, trained against one process."""

import copy
import gc
import re
import warnings

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

import launcher
from launcher import terminal
from launcher.distributed.utils import init_distributed
from launcher.parallel.units import plain_name

KINDS = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "masked": "MODEL_FOR_MASKED_LM_MAPPING",
    "classifier": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "image": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
}
ARCHITECTURES = [
    (kind, name)
    for kind, mapping in KINDS.items()
    for name in getattr(modeling_auto, f"{mapping}_NAMES")
]

VOCABULARY, STEPS, MOST_PARAMETERS = 96, 3, 3_000_000
# By the names of config keys, whatever the model. The first that matches counts.
SIZES = {
    r".*(drop|jitter|noise).*": 0.0,
    r".*vocab_size.*(?<!type_vocab_size)": VOCABULARY,
    r"(pad)_token_(id|index)": 0,
    r".*_token_(id|index)": 1,
    r".*(experts_per_tok.*|top_?k|selected_experts)": 2,
    r"(n_group|topk_group|first_k_dense_replace|n_shared_experts)": 1,
    r"(.*num.*_experts|n_routed_experts)": 4,
    r"(num_hidden_layers|n_layers?|num_layers|depth|(num_)?(en|de)coder_layers)": 2,
    r"(.*attention_heads|n_heads?|num_heads|num_key_value_heads|num_kv_heads)": 2,
    r"(head_dim|d_kv|d_head|kv_channels|.*lora_rank|qk_rope_head_dim)": 16,
    r"(qk_nope_head_dim|v_head_dim|rotary_dim|mamba_(d_state|chunk_size)|state_size|chunk_size)": 8,
    r"(mamba_n_heads|mamba_d_head)": 8,
    r"mamba_d_ssm": 64,
    r"(.*intermediate_size.*|.*ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|hidden_dim)": 48,
    r"(hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|d_embed)": 32,
    r"(word_embed_proj_dim|pooler_hidden_size)": 32,
    r"image_size": 32,
    r"window_size": 2,
    r"depth_multiplier": 0.25,
    r"(max_position_embeddings|n_positions)": 64,
}


def shrunk(values, vocabulary=VOCABULARY):
    """Returns the values of a config that make it tiny and free of randomness."""
    changed = {}
    for key, value in values.items():
        size = next((size for name, size in SIZES.items() if re.fullmatch(name, key)), None)
        if isinstance(value, dict) and "model_type" in value:
            changed[key] = value | shrunk(value, vocabulary)
        elif size == VOCABULARY and type(value) is int:
            changed[key] = vocabulary
        elif size is not None and type(value) in (int, float):
            changed[key] = type(value)(size)
        elif value is None and re.fullmatch(r"head_dim|num_key_value_heads|.*_per_tok|pad_.*", key):
            changed[key] = size
        elif key.endswith("layer_types") and isinstance(value, list):
            changed[key] = [value[0], value[-1]]
        elif key == "num_heads" and isinstance(value, list):
            changed[key] = [2] * len(value)
        elif key == "depths" and isinstance(value, list):
            changed[key] = [1] * len(value)
        elif key in ("hidden_sizes", "embed_dims") and isinstance(value, list):
            changed[key] = [40] * len(value)
    return changed


def build(kind, name):
    config_class = transformers.CONFIG_MAPPING[name]
    cls = getattr(modeling_auto, KINDS[kind])[config_class]
    cls = cls[0] if isinstance(cls, tuple) else cls
    config = config_class(**shrunk(config_class().to_dict()))
    config.get_text_config().pad_token_id = config.decoder_start_token_id = 0
    config.use_cache = False
    if cls.config_class is not config_class:
        config = config.get_text_config()
    with torch.device("meta"):
        size = sum(each.numel() for each in cls(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return cls(config).float().train()


def batch(kind, step, rows, dtype):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(3, VOCABULARY, (4, 8), generator=generator)
    classes = torch.tensor([0, 1, 1, 1])
    if kind == "image":
        inputs = {
            "pixel_values": torch.randn(4, 3, 32, 32, generator=generator).to(dtype),
            "labels": classes,
        }
    else:
        tokens[:, -1] = 1  # some classifiers read the end token
        inputs = {"input_ids": tokens, "labels": classes if kind == "classifier" else tokens}
    return {name: each[rows].clone() for name, each in inputs.items()}


def train(model, optimizer, kind, shares):
    """Returns the names of the parameters that get no gradient in the first step."""
    dtype = next(model.parameters()).dtype
    for step in range(STEPS):
        for rows in shares:
            (model(**batch(kind, step, rows, dtype)).loss.mean() / len(shares)).backward()
        optimizer.step()
        if step == 0:
            unreached = {plain_name(n) for n, p in model.named_parameters() if _lacks_a_gradient(p)}
        optimizer.zero_grad()
    return unreached


def _lacks_a_gradient(parameter):
    return parameter.requires_grad and parameter.grad is None


def _sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01)


def _distance(one, other):
    return sum((one[name].double() - other[name].double()).square().sum() for name in one) ** 0.5


def _reference(kind, name):
    """Returns the model, and one process's result. Each rank computes it under its own seed."""
    model = build(kind, name)
    shares = [slice(0, 2), slice(2, 4)]
    if any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for each in model.modules()):
        # It is meant to see all rows together. Over four of them, it magnifies fp32's rounding.
        model, shares = model.double(), [slice(0, 4)]
    plain = copy.deepcopy(model)
    torch.manual_seed(dist.get_rank())
    unreached = train(plain, _sgd(plain), kind, shares)
    return model, plain.state_dict(), unreached


def compare(kind, name, profiles):
    """On 2 ranks. Returns each profile's outcome, or why the architecture cannot be tried."""
    gc.collect()  # every optimizer's step looks at the models that are still there
    gc.freeze()  # so that the next collection need not walk what has been imported
    warnings.simplefilter("ignore")
    warnings_shown = terminal.unrecorded_warnings
    init_distributed(launcher.resolve("full_shard", num_processes=2), "cpu")
    transformers.logging.set_verbosity_error()
    try:
        model, expected, unreached = _reference(kind, name)
    except Exception as raised:
        return f"does not build: {raised!r}"[:200]
    update, updates = float(_distance(model.state_dict(), expected)), [None, None]
    dist.all_gather_object(updates, update)
    if not abs(updates[0] - updates[1]) < 1e-6 * update:
        return "does not build: it is random, or diverges"
    outcomes = {}
    for profile in profiles:
        sharded = copy.deepcopy(model)
        accelerator = launcher.accelerator(
            profile, device="cpu", mixed_precision="no", num_processes=2
        )
        warnings_shown.clear()
        try:
            sharded, optimizer = accelerator.prepare(sharded, _sgd(sharded))
            assert abs(accelerator.verdicts[-1].observed.parameter_share - 0.5) < 0.05
            rank = accelerator.process_index
            train(sharded, optimizer, kind, [slice(2 * rank, 2 * rank + 2)])
            state = accelerator.get_state_dict(sharded)
        except launcher.LauncherError as refusal:
            outcomes[profile] = f"refused: {refusal}"
            continue
        except Exception as raised:
            outcomes[profile] = f"crashed: {raised!r}"[:300]
            continue
        finally:
            accelerator.free_memory()
        if accelerator.is_main_process:
            error = _distance(expected, state) / update
            is_named = any(each.code == "not-reached" for each in warnings_shown)
            outcomes[profile] = "right" if error < 2e-3 else f"wrong: by {error:.2%}"
            if is_named != bool(unreached):
                outcomes[profile] = f"wrong: named {warnings_shown} for {unreached}"
    return outcomes

"""`launcher train --packing` on a tiny causal model, against plain transformers row by row."""

import gc
import warnings

import registry
import tiny
import torch
import torch.distributed as dist
import transformers
from processes import metrics, record
from torch.nn import functional as F
from training import prepared

import launcher
from launcher.diagnostics import LauncherError
from launcher.distributed.utils import init_distributed
from launcher.train.run import run_on_this_rank

_WITH_IMAGES = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

DERIVED = object()  # the config works it out from the other sizes
_LINEAR = {"linear_head_dim": 8, "linear_num_heads": 2}
_LATENT = {"qk_head_dim": DERIVED, "head_dim": DERIVED, "num_expert_group": 1}
_GEMMA_4 = {"per_layer_config": DERIVED, "hidden_size_per_layer_input": 8}
_GEMMA_3N = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "intermediate_size": 48,
    "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
    "hidden_size_per_layer_input": 8,
}
_INKLING = {"swa_num_key_value_heads": 2, "swa_head_dim": 16}
# With few heads many scores are exactly 0, and `topk` breaks such ties by the length of the batch.
_INDEXER = {
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# For the text models that the sizes by key do not build, or leave without one kind of layer.
OWN_SIZES = {
    "bailing_hybrid": _LINEAR | _LATENT | {"layer_group_size": 2, "num_nextn_predict_layers": 0},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v3": _LATENT,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "ernie4_5_moe": {"moe_k": 2, "moe_layer_end_index": 1},
    "gemma3n_text": _GEMMA_3N,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": {"per_layer_config": DERIVED},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    **dict.fromkeys(["inkling_text", "inkling2_text", "inkling2_loop_text"], _INKLING),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 8},
    "kimi_linear": _LINEAR | _LATENT,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4, "n_groups": 1, "time_step_rank": 8},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "adapter_rank": 4},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 8},
}
# Whatever the model, if it has the key: so that windows, the router's loss and leaks all show.
SWITCHES = {"sliding_window": 4, "output_router_logits": True, "initializer_range": 0.1}


def _sizes(values, vocabulary):
    sizes = registry.shrunk(values, vocabulary)
    sizes |= {key: new for key, new in SWITCHES.items() if values.get(key) is not None}
    if isinstance(text := values.get("text_config"), dict):
        sizes["text_config"] = _without_derived(text | _sizes(text, vocabulary))
    own = OWN_SIZES.get(values["model_type"], {})
    return sizes | {key: size for key, size in own.items() if key in values}


def _without_derived(values):
    return {key: value for key, value in values.items() if value is not DERIVED}


def config_of(name, vocabulary=261, **changes):
    config_class = transformers.CONFIG_MAPPING[name]
    sizes = _sizes(config_class().to_dict(), vocabulary)
    return config_class(**_without_derived(sizes) | changes)


def save(folder, name, **changes):
    config = config_of(name, **changes)
    auto = transformers.AutoModelForCausalLM
    if config.get_text_config() is not config and type(config) in _WITH_IMAGES:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = sum(each.numel() for each in auto.from_config(config).parameters())
    if size > 4 * registry.MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    auto.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def row_by_row(model, rows):
    """Returns the cross-entropy, the gradient norm of the model's own objective, and its aux_loss."""
    count = sum((labels >= 0).sum() for _, labels in rows)
    loss = auxiliary = 0.0
    for ids, labels in ((torch.tensor(each).long()[None] for each in row) for row in rows):
        output = model(input_ids=ids, labels=labels, use_cache=False)
        share, logits = (labels >= 0).sum() / count, output.logits[0].float()
        own = objective = F.cross_entropy(logits[:-1], labels[0, 1:])
        unshifted = F.cross_entropy(logits, labels[0])  # as BART's decoder takes its labels
        if output.loss is not None and not torch.isclose(output.loss, unshifted, rtol=1e-6):
            objective = output.loss
        (objective * share).backward()
        loss += (own * share).item()
        if torch.is_tensor(getattr(output, "aux_loss", None)):
            auxiliary += (output.aux_loss * share).item()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return loss, torch.nn.utils.get_total_norm(gradients).item(), auxiliary


def first_rows(data, options):
    return prepared(data, options).data.first_step_rows()


def _plain_model(name, folder):
    """Returns the saved model, if plain transformers can train it and gives one answer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save(folder, name)).train()
    with torch.device("meta"):  # loading forgets what the class freezes, such as a table of sines
        for key, each in type(model)(model.config).named_parameters():
            model.get_parameter(key).requires_grad_(each.requires_grad)
    ids = torch.arange(3, 12)[None]
    first, second = (model(input_ids=ids, labels=ids, use_cache=False).logits for _ in range(2))
    first.sum().backward()
    model.zero_grad()
    assert first.ndim == 3 and torch.equal(first, second), "it is random"
    return model


def compare(name, data, folder, options):
    """On every rank. Returns the outcome, and the tuned pieces that ran."""
    gc.collect()
    gc.freeze()  # so that the next collection need not walk what has been imported
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    init_distributed(launcher.resolve("full_shard", num_processes=2), "cpu")
    failure = [None]
    if dist.get_rank() == 0:
        try:
            model = _plain_model(name, folder / "model")
        except Exception as raised:
            failure = [f"does not build: {raised!r}"[:200]]
    dist.broadcast_object_list(failure)
    if failure[0]:
        return failure[0], {}
    out = folder / "run"
    try:
        run = prepared(data, options | {"model": folder / "model", "output_dir": out})
        assert run_on_this_rank(run) == 0
    except LauncherError as refusal:
        return f"refused: {refusal}", {}
    except Exception as raised:
        return f"crashed: {raised!r}"[:300], {}
    if dist.get_rank():
        return None
    assert abs(record(out)["observed"]["parameter_share"] - 0.5) < 0.06  # tiny rows split unevenly
    loss, norm, _ = row_by_row(model, run.data.first_step_rows())
    errors = metrics(out, "loss")[0] / loss - 1, metrics(out, "grad_norm")[0] / norm - 1
    is_right = abs(errors[0]) < 1e-5 and abs(errors[1]) < 1e-4
    return "right" if is_right else f"wrong: by {errors}", record(out)["tuned"]

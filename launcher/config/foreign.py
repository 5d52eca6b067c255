"""The option names of Trainer, TRL and axolotl, and what each is here, for hints and `convert`.

A name that means exactly what one of our options does is not listed: it is that option's alias.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from launcher.diagnostics import did_you_mean

Kind = Literal["renamed", "similar", "always", "idle", "unsupported"]

_OFF = ("false", "0", "0.0", "no", "none", "")
A_KERNEL = "it chooses a kernel, and the built-in trainer has its own"
_YOUR_SCRIPT = "your own script can do it under `launcher run`"


@dataclass(frozen=True)
class Foreign:
    """What another tool's name is here. `renamed` keeps its values, and `similar` needs others."""

    kind: Kind
    text: str  # our option's name if it is renamed
    harmless: tuple[str, ...] = _OFF  # values, in lower case, that ask for what we do anyway

    def hint(self, dashes: str) -> str:
        text = re.sub(r"--(?=\w)", dashes, self.text)
        return {
            "renamed": f"it is called {dashes}{text} here",
            "similar": f"the nearest thing here: {text}",
            "always": f"it is always on here: {text}",
            "idle": f"there is no such option here: {text}",
            "unsupported": f"it is not supported: {text}",
        }[self.kind]


def _all(kind: Kind, names: str, text: str, *harmless: str) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(kind, text, harmless or _OFF))


_RENAMED = {
    "base_model": "model",
    "revision_of_model": "model_revision",
    "tokenizer_config": "tokenizer",
    "sequence_len": "max_length",
    "sample_packing": "packing",
    "micro_batch_size": "batch_size",
    "num_epochs": "epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "cosine_min_lr_ratio": "min_lr_rate",
    "wandb_name": "run_name",
    "wandb_project": "project",
    "tensor_parallel_size": "parallelism_config_tp_size",
    "expert_parallel_size": "fsdp_expert_parallel_size",
    "context_parallel_size": "parallelism_config_cp_size",
    "sequence_parallel_degree": "parallelism_config_cp_size",
    "dp_shard_size": "parallelism_config_dp_shard_size",
    "dp_replicate_size": "parallelism_config_dp_replicate_size",
    "tokens": "add_tokens",
    "no_cuda": "use_cpu",
    "train_batch_size": "batch_size",
    "per_gpu_train_batch_size": "batch_size",
}

FOREIGN: dict[str, Foreign] = {
    **{theirs: Foreign("renamed", ours) for theirs, ours in _RENAMED.items()},
    **_all("similar", "dataset_name datasets dataset_mixture train_file",
           "data, which on the command line comes first, with no flag"),
    **_all("similar", "test_datasets validation_file", "--eval_data"),
    **_all("similar", "val_set_size", "--eval_fraction, or --eval_rows"),
    **_all("similar", "eval_strategy evaluation_strategy do_eval evals_per_epoch",
           "--eval_data or --eval_fraction turns evaluation on, and --eval_steps spaces it"),
    **_all("similar", "save_strategy saves_per_epoch",
           "--save_steps, --save_minutes and --save_at_end"),
    **_all("idle", "save_only_model", "a checkpoint has all state, and model/ has the model alone"),
    **_all("similar", "logging_strategy", "--logging_steps"),
    **_all("similar", "fsdp", "--fsdp_sharding_strategy, or a --profile"),
    **_all("similar", "fsdp_config accelerator_config", "--profile, or each key as a flag"),
    **_all("similar", "parallelism_config",
           "--parallelism_config_tp_size and --parallelism_config_cp_size"),
    **_all("similar", "auto_find_batch_size", "--profile auto, with --global_batch_size"),
    **_all("similar", "activation_offloading", "--fsdp_activation_checkpointing_offload"),
    **_all("similar", "dtype torch_dtype",
           "--mixed_precision for computing, --param_dtype for training, --save_dtype for saving"),
    **_all("similar", "use_peft adapter", "--lora_rank turns LoRA on, and --load_in_4bit QLoRA"),
    **_all("similar", "lora_model_dir", "--model takes an adapter too"),
    **_all("similar", "train_on_inputs", "--assistant_only_loss false"),
    **_all("similar", "chat_template_jinja", "--chat_template, which takes a file"),
    **_all("similar", "special_tokens", "--eos_token and --add_tokens"),
    **_all("similar", "reinit_weights", "`launcher pretrain`"),
    **_all("similar", "auto_resume_from_checkpoints", "--resume"),
    **_all("similar", "use_tensorboard use_wandb use_mlflow", "--report_to"),
    **_all("similar", "max_train_samples", "a source's max_rows, in --data_sources"),
    **_all("similar", "max_eval_samples", "--eval_rows"),
    **_all("similar", "data_seed", "--seed orders the data too"),
    **_all("always", "do_train", "the command trains", "true"),
    **_all("always", "average_tokens_across_devices", "the loss is a mean over all tokens", "true"),
    **_all("always", "enable_jit_checkpoint", "a stop signal saves first", "true", "false"),
    **_all("always", "shuffle_dataset shuffle_merged_datasets",
           "each epoch is shuffled", "true", "false"),
    **_all("always", "padding_free", "rows are packed, if the model allows", "true", "false"),
    **_all("always", "prediction_loss_only", "evaluation takes the loss alone", "true", "false"),
    **_all("always", "logging_first_step include_num_input_tokens_seen include_tokens_per_second",
           "metrics.jsonl has every step, with its tokens", "true", "false", "all", "no"),
    **_all("always", "restore_callback_states_from_checkpoint",
           "a resume restores all state", "true", "false"),
    **_all("always", "save_safetensors", "models are saved as safetensors", "true"),
    **_all("always", "lora_target_linear",
           "without --lora_target_modules, every linear layer is adapted", "true"),
    **_all("always", "lora_task_type", "the task is CAUSAL_LM", "causal_lm"),
    **_all("always", "bnb_4bit_quant_type", "4-bit weights are NF4", "nf4"),
    **_all("always", "truncation_mode excess_length_strategy",
           "a long row keeps its start", "keep_start", "truncate"),
    **_all("always", "packing_strategy", "--packing keeps rows whole", "bfd", "ffd"),
    **_all("always", "loss_type", f"the loss is cross-entropy; for another, {_YOUR_SCRIPT}",
           "nll", "chunked_nll"),
    **_all("always", "metric_for_best_model", "the best has the lowest loss", "loss", "eval_loss"),
    **_all("always", "greater_is_better", "the best has the lowest loss", "false"),
    **_all("always", "train_sampling_strategy", "rows come in a random order", "random"),
    **_all("always", "train_on_eos", "each reply's end token is trained", "turn"),
    **_all("always", "roles_to_train", "the assistant's turns are trained", "assistant"),
    **_all("idle", "eot_tokens", "the token that ends a turn is found in the template"),
    **_all("idle", "pad_token pad_to_multiple_of pad_to_sequence_len",
           "padding is left out or masked"),
    **_all("idle", "resize_token_embeddings_to_32x", "the embeddings keep their size"),
    **_all("idle", "model_type tokenizer_type tokenizer_use_fast is_llama_derived_model",
           "the model's own config tells the classes"),
    **_all("idle", """use_liger_kernel liger_kernel_config liger_rope liger_rms_norm
           liger_layer_norm liger_glu_activation liger_swiglu liger_cross_entropy
           liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy flash_attention
           sdp_attention xformers_attention flex_attention eager_attention flash_attn_rms_norm
           flash_attn_cross_entropy flash_attn_fuse_mlp flash_attn_fuse_qkv
           lora_mlp_kernel lora_qkv_kernel lora_o_kernel""",
           A_KERNEL),
    **_all("idle", "tf32", "it only rounds fp32 products, which torch's own switch decides here"),
    **_all("idle", "bf16_full_eval fp16_full_eval",
           "--mixed_precision sets the precision, for evaluation too"),
    **_all("idle", "gradient_checkpointing_kwargs activation_checkpointing_kwargs",
           "recomputation is never reentrant"),
    **_all("idle", "bnb_4bit_quant_storage use_bnb_nested_quant",
           "4-bit weights are sharded as they are, with plain scales"),
    **_all("idle", "per_device_eval_batch_size eval_batch_size eval_packing eval_sample_packing",
           "evaluation uses --batch_size too, and covers each row once"),
    **_all("idle", """eval_delay eval_do_concat_batches eval_use_gather_object batch_eval_metrics
           eval_accumulation_steps include_for_metrics eval_table_size eval_max_new_tokens""",
           "evaluation keeps no predictions; --eval_samples shows answers"),
    **_all("idle", """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
           dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
           dataset_num_proc dataset_processes""",
           "data is tokenized once on all cores, and read a step ahead"),
    **_all("idle", "dataset_prepared_path", "tokens are cached by themselves, under --cache_dir"),
    **_all("idle", "remove_unused_columns label_names length_column_name",
           "a row's shape tells which columns are read"),
    **_all("idle", """ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
           ddp_static_graph ddp_backend local_rank ignore_bias_buffers""",
           "the launcher sets up the ranks"),
    **_all("idle", "deepspeed",
           "FSDP shards here; the full_shard profile matches ZeRO-3, and shard_grad_op ZeRO-2"),
    **_all("idle", """push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_revision
           hub_always_push hf_use_auth_token""",
           "nothing is uploaded; `hf upload` takes the run's model/ folder"),
    **_all("idle", """log_level log_level_replica log_on_each_node disable_tqdm
           logging_nan_inf_filter skip_memory_metrics""",
           "each rank logs in the run folder; --debug keeps libraries' warnings on screen"),
    **_all("idle", "logging_dir", "trackers write to trackers/ in the run folder"),
    **_all("idle", """trackio_space_id trackio_bucket_id trackio_static_space_id wandb_entity
           wandb_watch wandb_log_model wandb_mode wandb_run_id""",
           "set the tracker's own variable, such as WANDB_ENTITY"),
    **_all("idle", "loss_watchdog_threshold loss_watchdog_patience",
           "only a loss that is not finite ends a run; see --skip_spikes"),
    **_all("idle", "save_on_each_node", "all machines share the run folder, or a bucket"),
    **_all("idle", "torch_empty_cache_steps use_cache strict", "it changes no result"),
    **_all("unsupported", "rl beta max_prompt_length num_generations reward_funcs trl reward_model",
           f"it is for preferences or rewards, such as DPO; {_YOUR_SCRIPT}"),
    **_all("unsupported", "qat quantization", f"quantization-aware training; {_YOUR_SCRIPT}"),
    **_all("unsupported", """relora relora_steps relora_prune_ratio relora_cpu_offload
           jagged_restart_steps jagged_restart_warmup_steps jagged_restart_anneal_steps""",
           f"ReLoRA restarts the adapter and the schedule; {_YOUR_SCRIPT}"),
    **_all("unsupported", """neftune_noise_alpha label_smoothing_factor use_rslora use_dora
           peft_use_rslora peft_use_dora lora_target_parameters loraplus_lr_ratio optim_args
           optim_target_modules unfrozen_parameters cosine_constant_lr_ratio do_predict
           dataset_kwargs lora_fan_in_fan_out adafactor""", _YOUR_SCRIPT),
    **_all("similar", """model_init_kwargs model_config overrides_of_model_config
           router_aux_loss_coef output_router_logits rope_scaling""", "--config_overrides"),
    **_all("unsupported", "load_in_8bit", "frozen weights have 16 bits, or 4 with --load_in_4bit"),
    **_all("similar", "pretraining_dataset", "DATA, with --streaming"),
    **_all("unsupported", "group_by_length",
           "it changes a step's rows, and packed micro-batches have no padding to save"),
    **_all("unsupported", "dataloader_drop_last", "an epoch's last step may be short"),
    **_all("unsupported", "ignore_data_skip", "a resume goes on at its exact row, at no cost"),
    **_all("unsupported", "full_determinism", "--seed fixes all but the order of a GPU's sums"),
}  # fmt: skip


def hint_for(name: str, known: Iterable[str], dashes: str = "") -> str | None:
    """Returns a hint for a name that is not `known`, by its meaning or a very close spelling."""
    if name in FOREIGN:
        return FOREIGN[name].hint(dashes)
    nearest = did_you_mean(name, known, closeness=0.85)
    return nearest and nearest.replace("mean ", f"mean {dashes}")

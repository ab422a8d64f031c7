"""Settings of the GPTQ family that change no number once the weights are made.

Each was looked up in its maker's source. They record the calibration, choose among the maker's own kernels,
or list the quantised layers, which the tensors themselves show.
"""

from cute_lowbit.checkpoints.methods.settings import Settings

_AUTOGPTQ_AND_GPTQMODEL = """
    meta lm_head damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
    model_name_or_path model_file_base_name
"""
_OPTIMUM = """
    dataset tokenizer batch_size pad_token_id max_input_length model_seqlen block_name_to_quantize
    module_name_preceding_first_block modules_in_block_to_quantize cache_block_outputs backend
    use_exllama disable_exllama exllama_config use_cuda_fp16
"""
_AUTOAWQ = "modules_to_not_convert do_fuse fuse_max_seq_len modules_to_fuse"
_AUTO_ROUND = """
    provider amp autoround_version enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input enable_alg_ext enable_full_range gradient_accumulate_steps iters lr minmax_lr
    low_gpu_mem_usage nsamples n_samples seqlen seed train_bs scale_dtype quant_block_list
    to_quant_block_names model_free supported_types static_kv_granularity static_attention_granularity
"""
_HARMLESS = frozenset(f"{_AUTOGPTQ_AND_GPTQMODEL} {_OPTIMUM} {_AUTOAWQ} {_AUTO_ROUND}".split())
_ACTIVATIONS = ("act_bits", "act_group_size", "act_sym", "act_dynamic", "act_data_type")


def harmless(settings: Settings) -> frozenset[str]:
    """Those, and auto-round's description of the types if it says integer weights and exact activations."""
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    settings.choice("act_bits", (16, 32), 16)
    return _HARMLESS | {"data_type", *_ACTIVATIONS}

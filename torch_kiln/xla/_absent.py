"""The tables of the names that torch_xla has and Kiln does not support.

All can be imported, since scripts import them before they know whether they need them. Any call
raises.
"""

from torch_kiln.xla._refusals import NO_SPMD, NO_TPUS

_NO_PALLAS = "generates its own CPU kernels and does not run Pallas or JAX"
_NO_HLO = "does not use XLA or StableHLO, and shows its graphs with torch_kiln.explain()"
_NO_SHARDING = "shards parameters and optimizers through PyTorch's own fully_shard"
_NO_CHECKPOINTS = "saves sharded state through torch.distributed.checkpoint"
_NO_QUANTIZATION = "quantizes through torchao"
_NO_DUMPS = "does not write XLA's dumps and reports, and has torch_kiln.explain()"
_NO_CHANNELS = "sends between replicas with collective_permute or torch.distributed"
_NO_DLPACK = "hands a tensor to DLPack through its .cpu()"
_INTERNAL = "does not have the internals of PyTorch/XLA"


def _table(*rows: tuple[str, str, str]) -> dict[str, str]:
    return {
        ".".join(filter(None, ("torch_xla", parent, name))): reason
        for parent, names, reason in rows
        for name in names.split()
    }


REFUSED_MODULES = _table(
    ("", "tpu _internal.tpu experimental.plugins", NO_TPUS),
    ("", "stablehlo tf_saved_model_integration utils.stablehlo_test_utils", _NO_HLO),
    ("", "_XLAC", _NO_HLO),
    ("amp.syncfree", "_functional", _INTERNAL),
    ("core", "xla_builder xla_op_registry", _NO_HLO),
    ("debug", "frame_parser_util graph_saver metrics_compare_utils", _NO_DUMPS),
    ("debug", "metrics_saver model_comparator", _NO_DUMPS),
    ("distributed", "fsdp zero_redundancy_optimizer", _NO_SHARDING),
    ("distributed", "spmd", NO_SPMD),
    ("experimental", "custom_kernel pallas_kernels splash_attention", _NO_PALLAS),
    ("experimental", "deprecation pytreeify", _INTERNAL),
    ("experimental", "distributed_checkpoint", _NO_CHECKPOINTS),
    ("experimental", "dynamo_mark_sharding spmd_fully_sharded_data_parallel", NO_SPMD),
    ("experimental", "xla_sharding", NO_SPMD),
    ("experimental", "dynamo_set_buffer_donor mark_pattern_utils stablehlo_custom_call", _NO_HLO),
    ("experimental", "unbounded_dynamism_export xla_dynamic_reshape_ops", _NO_HLO),
    ("experimental", "xla_marker xla_mlir_debuginfo", _NO_HLO),
    ("experimental", "quantized xla_quantized_matmul", _NO_QUANTIZATION),
    ("utils", "closures keyd_queue", _INTERNAL),
    ("utils", "dlpack", _NO_DLPACK),
)

REFUSED_NAMES = _table(
    ("", "save_as_stablehlo save_torch_model_as_stablehlo", _NO_HLO),
    ("core.xla_model", "get_stablehlo get_stablehlo_bytecode", _NO_HLO),
    ("core.xla_model", "send recv", _NO_CHANNELS),
    ("core.xla_model", "CoalescingBuckets DeviceContext XLA_LIB check_view_sharing", _INTERNAL),
    ("debug.profiler", "get_tracer_marked_step set_tracer_marked_step", _INTERNAL),
    ("distributed.data_parallel", "ThreadResult", _INTERNAL),
    ("distributed.parallel_loader", "PerDeviceQueue", _INTERNAL),
    ("distributed.xla_backend", "ProcessGroupXla new_xla_process_group", _INTERNAL),
    ("distributed.xla_multiprocessing", "device_kind_handler_dict", NO_TPUS),
    ("experimental.assume_pure", "j2t_autograd", _NO_PALLAS),
    ("experimental.assume_pure", "make_fake_inputs prepare_computation_inputs", _INTERNAL),
    ("experimental.gradient_accumulation", "GradientAccumulationContext", _INTERNAL),
    ("experimental.gradient_accumulation", "XlaBuildHelper", _NO_HLO),
    ("experimental.scan", "Builder dynamic_slice dynamic_update_slice", _NO_HLO),
    ("experimental.scan", "Scan split", _INTERNAL),
    ("runtime", "get_master_ip", NO_TPUS),
    ("runtime", "use_spmd", NO_SPMD),
    ("utils.checkpoint", "CheckpointStatus chkpt_status", _INTERNAL),
)

"""The table of Kiln's counterpart for each name of torch_xla."""

import types
from collections.abc import Callable

import torch
import torch.utils.checkpoint

import torch_kiln
from torch_kiln import metrics, runtime
from torch_kiln.xla import (
    _amp,
    _collectives,
    _functions,
    _hints,
    _launch,
    _loaders,
    _loops,
    _model_parallel,
    _nested,
    _profiler,
    _replicas,
    _reporting,
    _saving,
    _steps,
    _utils,
)
from torch_kiln.xla._refusals import NoEffect

_Table = dict[str, object]

# The release whose interface this follows. Libraries compare it.
VERSION = "2.9.0"

_CUTS_ITSELF = "cuts its trace by itself, so a program needs no sync in either mode"
_FULL_PRECISION = "always multiplies in the full precision of the dtype"
_NEVER_MERGES = "never merges equal computations"
_RECORDS_AGAIN = "records the function on each call"
_PLANS_MEMORY = "decides by itself which memory to reuse"
_ONE_DEVICE = "has one device in a process"
_COMPILES_AT_CUT = "compiles a graph when it first runs"


def _from(module: types.ModuleType, names: str) -> _Table:
    return {name: getattr(module, name) for name in names.split()}


def _no_effect(reason: str, table: _Table) -> _Table:
    return {name: NoEffect(value, reason) for name, value in table.items()}


def _always(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


_PACKAGE: _Table = {
    **_from(_steps, "sync step compile"),
    "launch": _launch.launch,
    "device": lambda index=None: torch_kiln.device(index),
    "devices": lambda: [torch_kiln.device()],
    "real_devices": _functions.xla_real_devices,
    "device_count": _always(1),
    "manual_seed": lambda seed, device=None: torch_kiln.manual_seed(seed),
}

_EAGER = _no_effect(_CUTS_ITSELF, _from(_hints, "eager_mode eager_mode_context is_eager_mode"))

_XLA_MODEL: _Table = {
    **_from(_functions, "xla_device get_xla_supported_devices xla_real_devices"),
    **_from(_functions, "xla_replication_devices get_memory_info unlazy"),
    **_from(_functions, "get_rng_state set_rng_state fork_rng"),
    **_from(_steps, "add_step_closure wait_device_ops"),
    **_from(_collectives, "all_reduce all_gather all_to_all reduce_scatter collective_permute"),
    **_from(_collectives, "all_gather_bucketized reduce_scatter_bucketized"),
    **_from(_collectives, "collective_broadcast broadcast_master_param"),
    **_from(_collectives, "optimizer_step reduce_gradients all_reduce_bucketized_gradients"),
    **_from(_collectives, "rendezvous xla_rendezvous mesh_reduce do_on_ordinals _fetch_gradients"),
    **_from(_nested, "is_xla_tensor send_cpu_data_to_device ToXlaTensorArena"),
    **_from(_reporting, "master_print RateTracker"),
    **{f"REDUCE_{kind.upper()}": kind for kind in _collectives.REDUCTIONS},
    "MemoryInfo": dict,
    "_maybe_convert_to_cpu": _nested.to_cpu,
    "get_local_ordinal": lambda defval=0: _replicas.local_ordinal(),
    "get_ordinal": lambda defval=0: _replicas.global_ordinal(),
    "is_master_ordinal": _replicas.is_master_ordinal,
    "mark_step": _steps.sync,
    "optimization_barrier_": NoEffect(_hints.ignore, _NEVER_MERGES),
    "save": _saving.save,
    "set_replication": NoEffect(_hints.ignore, _ONE_DEVICE),
    "xla_device_hw": _always("CPU"),
    "xla_device_kind": _always("cpu"),
    "xrt_world_size": lambda defval=1: _replicas.world_size(),
}

_RUNTIME: _Table = {
    **_from(runtime, "initialize_cache get_num_cached_compilation_graph"),
    **_from(_functions, "set_device_type runtime_device_attributes"),
    **_from(_functions, "global_runtime_device_attributes"),
    **_from(_replicas, "world_size global_ordinal local_ordinal local_process_count host_index"),
    "addressable_device_count": _always(1),
    "addressable_runtime_device_count": _always(1),
    "clear_computation_cache": runtime.clear_cache,
    "device_type": _always("CPU"),
    "global_device_count": _replicas.world_size,
    "global_runtime_device_count": _replicas.world_size,
    "is_bf16_supported": _always(True),
    "is_spmd": _always(False),
    "local_device_count": _replicas.local_process_count,
    "process_count": _replicas.world_size,
    "process_index": _replicas.global_ordinal,
    "using_pjrt": _always(True),
}

# The calls of the extension module that scripts make although they are private.
_XLAC: _Table = {
    "_clear_xla_counters": metrics.clear_all,
    "_clear_xla_metrics": metrics.clear_all,
    "_get_executed_fallback_ops": _reporting.executed_fallback_ops,
    "_get_use_eager_mode": _EAGER["is_eager_mode"],
    "_get_xla_tensors_text": _reporting.pending_work_as_text,
    "_set_use_eager_mode": _EAGER["eager_mode"],
    "_xla_counter_names": metrics.counter_names,
    "_xla_counter_value": metrics.counter_value,
    "_xla_get_all_devices": _functions.xla_replication_devices,
    "_xla_get_cpu_tensors": _nested.to_cpu,
    "_xla_get_default_device": _always("xla:0"),
    "_xla_get_default_device_ordinal": _replicas.global_ordinal,
    "_xla_get_devices": _functions.xla_real_devices,
    "_xla_get_mat_mul_precision": NoEffect(_hints.get_mat_mul_precision, _FULL_PRECISION),
    "_xla_get_num_processes": _replicas.world_size,
    "_xla_get_process_index": _replicas.global_ordinal,
    "_xla_get_replication_devices_count": _replicas.world_size,
    "_xla_get_rng_seed": _functions.get_rng_state,
    "_xla_memory_info": _functions.get_memory_info,
    "_xla_metric_data": metrics.metric_data,
    "_xla_metric_names": metrics.metric_names,
    "_xla_metrics_report": metrics.metrics_report,
    "_xla_num_devices": _always(1),
    "_xla_optimization_barrier_": _XLA_MODEL["optimization_barrier_"],
    "_xla_real_devices": _functions.xla_real_devices,
    "_xla_runtime_is_initialized": _always(True),
    "_xla_set_default_device": NoEffect(_always("xla:0"), _ONE_DEVICE),
    "_xla_set_mat_mul_precision": NoEffect(_hints.set_mat_mul_precision, _FULL_PRECISION),
    "_xla_set_rng_seed": _functions.set_rng_state,
    "_xla_set_use_full_mat_mul_precision": NoEffect(_hints.ignore, _FULL_PRECISION),
    "_xla_step_marker": lambda *args, **kwargs: torch_kiln.sync(),
    "_xla_sync_multi": _functions.unlazy,
    "_xla_wait_device_ops": _steps.wait_device_ops,
    "_xla_warm_up_cache": NoEffect(_hints.ignore, _COMPILES_AT_CUT),
}

# Each constant holds the name of a variable of the environment, which is mostly its own.
_VARIABLES = """
    ACCELERATOR_TYPE CLOUD_TPU_TASK_ID CPU_NUM_DEVICES LOCAL_RANK LOCAL_WORLD_SIZE
    PJRT_CPU_ASYNC_CLIENT PJRT_DEVICE PJRT_DIST_SERVICE_ADDR PJRT_DYNAMIC_PLUGINS
    PJRT_LOCAL_PROCESS_COUNT PJRT_LOCAL_PROCESS_RANK PJRT_SELECT_DEFAULT_DEVICE RANK TPUVM_MODE
    TPU_ACCELERATOR_TYPE TPU_CHIPS_PER_HOST_BOUNDS TPU_CHIPS_PER_PROCESS_BOUNDS TPU_HOST_BOUNDS
    TPU_NUM_DEVICES TPU_PROCESS_ADDRESSES TPU_PROCESS_BOUNDS TPU_PROCESS_PORT TPU_SKIP_MDS_QUERY
    TPU_VISIBLE_CHIPS TPU_WORKER_HOSTNAMES TPU_WORKER_ID WORKER_ID WORLD_SIZE
"""

_MODULES: dict[str, _Table] = {
    "_XLAC": _XLAC,
    "_internal": {},
    "amp": _from(_amp, "autocast GradScaler"),
    "amp.autocast_mode": _from(_amp, "autocast"),
    "amp.grad_scaler": _from(_amp, "GradScaler"),
    "amp.syncfree": _from(_amp, "Adam AdamW SGD"),
    "amp.syncfree.adam": _from(_amp, "Adam"),
    "amp.syncfree.adamw": _from(_amp, "AdamW"),
    "amp.syncfree.sgd": _from(_amp, "SGD"),
    "backends": _no_effect(
        _FULL_PRECISION, _from(_hints, "get_mat_mul_precision set_mat_mul_precision")
    ),
    "core.dynamo_bridge": _from(_functions, "extract_compiled_graph"),
    "core.functions": {
        **_from(_model_parallel, "all_gather all_reduce distributed_mm SyncBatchNorm"),
        **_from(_model_parallel, "AllGather AllReduce AllReduceSumLayer"),
    },
    "core.xla_env_vars": {
        **{name: name for name in _VARIABLES.split()},
        "TPU_MESH_CTLER_ADDR": "TPU_MESH_CONTROLLER_ADDRESS",
        "TPU_MESH_CTLER_PORT": "TPU_MESH_CONTROLLER_PORT",
    },
    "core.xla_model": _XLA_MODEL,
    "debug.metrics": {
        **_from(metrics, "clear_all counter_names counter_value"),
        **_from(metrics, "metric_data metric_names metrics_report"),
        **_from(_reporting, "executed_fallback_ops short_metrics_report"),
        "clear_counters": metrics.clear_all,
        "clear_metrics": metrics.clear_all,
    },
    "debug.profiler": {
        **_from(_profiler, "StepTrace Trace trace_me start_trace stop_trace"),
        **_from(_profiler, "start_server trace trace_detached"),
    },
    "distributed.data_parallel": _from(_loaders, "Context DataParallel"),
    "distributed.fsdp": _from(_functions, "checkpoint_module"),
    "distributed.fsdp.utils": _from(_functions, "checkpoint_module"),
    "distributed.parallel_loader": _from(_loaders, "MpDeviceLoader ParallelLoader PerDeviceLoader"),
    "distributed.xla_backend": {},
    "distributed.xla_multiprocessing": {
        **_from(_launch, "spawn MpModelWrapper MpSerialExecutor"),
        "create_optimized_replica_groups": _always(None),
    },
    "experimental": {**_EAGER, "compile": _steps.compile},
    "experimental.assume_pure": _no_effect(
        _RECORDS_AGAIN,
        {
            **_from(_hints, "assume_pure PureModule"),
            "assume_pure_torch": lambda func, use_cache=False: func,
        },
    ),
    "experimental.callback": _from(_functions, "on_ready_callback on_ready_event"),
    "experimental.eager": _EAGER,
    "experimental.fori_loop": _from(_loops, "fori_loop while_loop"),
    "experimental.gradient_accumulation": _from(_loops, "gradient_accumulation"),
    # On the device, PyTorch's own already runs its loop over time as one kernel.
    "experimental.gru": {"GRU": torch.nn.GRU},
    "experimental.pjrt_backend": {},
    "experimental.scan": _from(_loops, "scan tree_flatten_none value_and_grad_partitioned"),
    "experimental.scan_layers": _from(_loops, "scan_layers"),
    "runtime": _RUNTIME,
    "test.test_utils": {
        **_from(_reporting, "now print_test_update print_training_update mp_test"),
        **_from(_reporting, "get_summary_writer write_to_summary close_summary_writer"),
    },
    "torch_xla": _PACKAGE,
    "utils.buffer_donor_context": _no_effect(
        _PLANS_MEMORY, _from(_hints, "alias_with_buffer_donor_config")
    ),
    "utils.checkpoint": {
        **_from(_functions, "checkpoint"),
        **_from(torch.utils.checkpoint, "CheckpointFunction get_device_states set_device_states"),
    },
    "utils.checkpoint_tagger": _from(_saving, "CheckpointTagger"),
    "utils.serialization": {
        "TensorReference": _saving.TensorReference,
        "load": _saving.load_parts,
        "save": _saving.save_in_parts,
    },
    "utils.utils": {
        **_from(_utils, "SampleGenerator FnDataGenerator getenv_as check_env_flag"),
        **_from(_utils, "Cleaner LazyProperty TmpFolder get_free_tcp_ports parallel_work"),
        **_from(_utils, "as_list flatten_nested_tuple list_copy_append shape"),
        **_from(_utils, "eprint null_print get_print_fn timed TimedScope"),
        **_from(_nested, "DataWrapper for_each_instance for_each_instance_rewrite"),
    },
    "version": {"__version__": VERSION},
}

ALIASES: dict[str, _Table] = {
    "torch_xla": {**_PACKAGE, "__version__": VERSION},
    **{f"torch_xla.{name}": table for name, table in _MODULES.items()},
}

"""The table of torch_xla's modules, and the importer that serves them."""

import importlib
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch_kiln
from torch_kiln import metrics, runtime
from torch_kiln.xla import _functions as own
from torch_kiln.xla import _replicas as replicas


def _named(*values: Callable[..., object]) -> dict[str, object]:
    return {value.__name__: value for value in values}


def _refusing(name: str, reason: str) -> Callable[..., object]:
    return lambda *args, **kwargs: own.refuse(name, reason)


_NO_SPMD = "has one device and no SPMD sharding"
_NO_PALLAS = "generates its own CPU kernels and does not run Pallas or JAX"
_NO_HLO = "does not use XLA or StableHLO"

ALIASES: dict[str, dict[str, object]] = {
    "torch_xla": {
        **_named(own.sync, own.step, own.compile, own.launch),
        # The release whose interface these follow. Libraries compare it.
        "__version__": "2.8.0",
        "device": lambda index=None: torch_kiln.device(index),
        "devices": lambda: [torch_kiln.device()],
        "device_count": lambda: 1,
        "manual_seed": lambda seed, device=None: torch_kiln.manual_seed(seed),
    },
    "torch_xla.amp": _named(own.autocast),
    "torch_xla.core": {},
    "torch_xla.core.dynamo_bridge": _named(own.extract_compiled_graph),
    "torch_xla.core.xla_model": {
        **_named(own.xla_device, own.optimizer_step, own.add_step_closure, own.save),
        **_named(own.get_rng_state, own.set_rng_state, own.get_memory_info),
        **_named(own.master_print, own.RateTracker),
        "mark_step": own.sync,
        "wait_device_ops": lambda devices=(): torch_kiln.wait_device_ops(),
        "xla_device_hw": lambda device: "CPU",
        **_named(replicas.all_reduce, replicas.reduce_gradients, replicas.broadcast_master_param),
        **_named(replicas.is_master_ordinal, replicas.rendezvous, replicas.mesh_reduce),
        **{f"REDUCE_{kind.upper()}": kind for kind in replicas.REDUCTIONS},
        "get_ordinal": lambda defval=0: replicas.global_ordinal(),
        "xrt_world_size": lambda defval=1: replicas.world_size(),
    },
    "torch_xla.debug": {},
    "torch_xla.debug.metrics": {
        **{name: getattr(metrics, name) for name in metrics.__all__ if "packed" not in name},
        "clear_counters": metrics.clear_all,
        "clear_metrics": metrics.clear_all,
    },
    "torch_xla.distributed": {},
    "torch_xla.distributed.parallel_loader": _named(own.MpDeviceLoader),
    "torch_xla.distributed.xla_backend": {},
    "torch_xla.distributed.xla_multiprocessing": _named(own.spawn),
    "torch_xla.experimental": {},
    "torch_xla.experimental.scan": _named(own.scan),
    "torch_xla.experimental.scan_layers": _named(own.scan_layers),
    "torch_xla.runtime": {
        **_named(runtime.initialize_cache, runtime.get_num_cached_compilation_graph),
        **_named(own.set_device_type),
        "clear_computation_cache": runtime.clear_cache,
        "device_type": lambda: "CPU",
        "is_spmd": lambda: False,
        "use_spmd": _refusing("torch_xla.runtime.use_spmd", _NO_SPMD),
        "local_device_count": lambda: 1,
        **_named(replicas.world_size, replicas.global_ordinal, replicas.local_ordinal),
        "process_index": replicas.global_ordinal,
        "process_count": replicas.world_size,
        "global_device_count": replicas.world_size,
        "global_runtime_device_count": replicas.world_size,
    },
    "torch_xla._internal": {},
}

# These import, since scripts do that before they know whether they need them. Any call raises.
ABSENT = {
    "torch_xla._internal.tpu": own.NO_TPUS,
    "torch_xla.distributed.fsdp": _NO_SPMD,
    "torch_xla.distributed.spmd": _NO_SPMD,
    "torch_xla.experimental.custom_kernel": _NO_PALLAS,
    "torch_xla.experimental.pallas_kernels": _NO_PALLAS,
    "torch_xla.experimental.spmd_fully_sharded_data_parallel": _NO_SPMD,
    "torch_xla.experimental.xla_sharding": _NO_SPMD,
    "torch_xla.stablehlo": _NO_HLO,
    "torch_xla.tpu": own.NO_TPUS,
}


def _why_absent(name: str) -> str | None:
    return next((why for top, why in ABSENT.items() if f"{name}.".startswith(f"{top}.")), None)


def _unknown(name: str) -> str:
    return f"{name} has no counterpart in Kiln, which stands in for torch_xla here."


class _Module(ModuleType):
    def __getattr__(self, attribute: str) -> object:
        name = f"{self.__name__}.{attribute}"
        if name in ALIASES or name in ABSENT:
            return importlib.import_module(name)
        reason = _why_absent(name)
        if reason is None or attribute.startswith("__"):
            raise AttributeError(_unknown(name))
        return _refusing(name, reason)


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "torch_xla":
            return None
        if fullname not in ALIASES and _why_absent(fullname) is None:
            raise ModuleNotFoundError(_unknown(fullname), name=fullname)
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(ALIASES.get(module.__name__, {}))


FINDER = _Finder()

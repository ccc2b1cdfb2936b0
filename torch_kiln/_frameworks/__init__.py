"""Integrations with libraries that keep their own lists of devices.

Nothing here imports a library. Each integration is applied when the program imports its library, or
immediately if it already has.
"""

import wrapt

from torch_kiln._frameworks import (
    accelerate,
    lightning,
    quantize_dynamic,
    safetensors,
    timer,
    torchao,
    transformers,
)

_WORKFLOWS = "torchao.quantization.quantize_.workflows"
_GLUE = {
    "accelerate.state": accelerate.join_ranks_as_cpus,
    "lightning.pytorch": lightning.register_strategy,
    "pytorch_lightning": lightning.register_strategy,
    "safetensors.torch": safetensors.load_through_the_cpu,
    "torch.ao.quantization.quantize": quantize_dynamic.follow_the_device,
    "torch.utils.benchmark.utils.timer": timer.time_the_work,
    "torchao": torchao.let_dynamo_trace,
    "torchao.prototype.quantization.int4.int4_opaque_tensor": torchao.run_int4,
    "torchao.quantization.quant_api": torchao.refuse_int4_for_gpus,
    f"{_WORKFLOWS}.int8.int8_tensor": torchao.run_int8,
    f"{_WORKFLOWS}.intx.intx_unpacked_to_int8_tensor": torchao.run_intx,
    "torchao.utils": torchao.release_float_weights,
    "transformers.integrations.hub_kernels": transformers.choose_the_cpus_kernels,
    "transformers.integrations.sdpa_attention": transformers.share_heads_in_attention,
    "transformers.trainer": transformers.make_dropout_resumable,
    "transformers.training_args": transformers.follow_accelerate,
}


def register_glue() -> None:
    for module, apply in _GLUE.items():
        wrapt.register_post_import_hook(apply, module)

"""Glue for libraries that keep their own lists of devices.

Nothing here imports a library. Each piece is applied when the program does, or at once if it has.
"""

import wrapt

from torch_kiln._frameworks import accelerate, lightning, safetensors, transformers

_GLUE = {
    "accelerate.state": accelerate.join_ranks_as_cpus,
    "lightning.pytorch": lightning.register_strategy,
    "pytorch_lightning": lightning.register_strategy,
    "safetensors.torch": safetensors.load_through_the_cpu,
    "transformers.integrations.hub_kernels": transformers.choose_the_cpus_kernels,
    "transformers.integrations.sdpa_attention": transformers.share_heads_in_attention,
    "transformers.trainer": transformers.make_dropout_resumable,
    "transformers.training_args": transformers.follow_accelerate,
}


def register_glue() -> None:
    for module, apply in _GLUE.items():
        wrapt.register_post_import_hook(apply, module)

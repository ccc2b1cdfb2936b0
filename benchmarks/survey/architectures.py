"""The survey's models, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

Inputs = dict[str, Tensor]
WORDS, IMAGE_SIZE = 1000, 64

# Each configuration takes those of these that it has.
SMALL = {
    "vocab_size": WORDS,
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("hidden_size", "embedding_size", "d_model", "pooler_hidden_size"), 128),
    **dict.fromkeys(("intermediate_size", "d_ff", "d_inner", "hidden_dim", "ffn_dim"), 256),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 256),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), 4),
    "num_key_value_heads": 2,
    **dict.fromkeys(("d_kv", "d_head"), 32),
    **dict.fromkeys(("num_local_experts", "num_experts"), 4),
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "image_size": IMAGE_SIZE,
    "use_cache": False,
}


@dataclass(frozen=True)
class Architecture:
    make_model: Callable[[], nn.Module]
    # From the batch size and a length.
    make_inputs: Callable[[int, int], Inputs]


def text(batch: int, length: int) -> Inputs:
    """The last sample is padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(3, WORDS, (batch, length)) * mask, "attention_mask": mask}


def two_texts(batch: int, length: int) -> Inputs:
    return text(batch, length) | {"decoder_input_ids": text(batch, length - 8)["input_ids"]}


def images(batch: int, _: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, IMAGE_SIZE, IMAGE_SIZE)}


def waves(batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, 100 * length)}


def spectrograms(batch: int, length: int) -> Inputs:
    ids = text(batch, length)["input_ids"]
    return {"input_features": torch.randn(batch, 80, 200), "decoder_input_ids": ids}


def from_transformers(
    kind: str, make_inputs: Callable[[int, int], Inputs] = text, **settings: object
) -> Architecture:
    def make_model() -> nn.Module:
        defaults = AutoConfig.for_model(kind)
        small = {name: value for name, value in SMALL.items() if hasattr(defaults, name)}
        # In evaluation mode, since two devices drop other elements.
        return AutoModel.from_config(AutoConfig.for_model(kind, **small | settings)).eval()

    return Architecture(make_model, make_inputs)


def from_timm(name: str, **settings: object) -> Architecture:
    def make_model() -> nn.Module:
        """In training mode, for batch norm's sake, but with nothing dropped."""
        model = timm.create_model(name, num_classes=10, drop_rate=0, **settings)
        for parameter in model.parameters():
            # A head of zeros would hide all that comes before it.
            if not parameter.any():
                nn.init.normal_(parameter, std=0.02)
        return model

    return Architecture(
        make_model, lambda batch, length: {"x": images(batch, length)["pixel_values"]}
    )


PLAIN_TEXT_MODELS = (
    *("albert", "bert", "bloom", "convbert", "deberta-v2", "distilbert", "electra", "gpt2"),
    *("gpt_neox", "mobilebert", "modernbert", "mpnet", "olmo2", "phi", "phi3", "qwen2"),
    *("qwen3_moe", "roberta", "roformer", "starcoder2"),
)
MODELS_WITH_A_HEAD_SIZE = ("gemma2", "llama", "mistral", "mixtral", "qwen3")
PLAIN_IMAGE_MODELS = (
    *("convnext_atto", "edgenext_xx_small", "efficientnet_b0", "ghostnet_050", "mobilenetv2_050"),
    *("mobilenetv3_small_075", "mobilevit_xxs", "poolformer_s12", "regnety_002", "resnet10t"),
    *("resnest14d", "test_nfnet"),
)
ARCHITECTURES = {
    **{kind: from_transformers(kind) for kind in PLAIN_TEXT_MODELS},
    **{kind: from_transformers(kind, head_dim=32) for kind in MODELS_WITH_A_HEAD_SIZE},
    "gptj": from_transformers("gptj", rotary_dim=16),
    "mamba": from_transformers("mamba", time_step_rank=8),
    "opt": from_transformers("opt", word_embed_proj_dim=128),
    **{kind: from_transformers(kind, two_texts) for kind in ("bart", "t5")},
    **{kind: from_transformers(kind, images, patch_size=8) for kind in ("dinov2", "vit")},
    "wav2vec2": from_transformers("wav2vec2", waves, conv_dim=[64] * 7),
    "whisper": from_transformers("whisper", spectrograms, max_source_positions=100),
    **{name: from_timm(name) for name in PLAIN_IMAGE_MODELS},
    "densenet": from_timm("densenet121", block_config=(2, 3, 3, 2)),
    "mixer": from_timm("mixer_s16_224", img_size=IMAGE_SIZE),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224", img_size=IMAGE_SIZE, window_size=4, drop_path_rate=0
    ),
}

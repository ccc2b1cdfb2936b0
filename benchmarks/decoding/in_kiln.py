"""Kiln's side: a model of one width in a process of its own, which generates when told to."""

import ctypes
import gc
import time
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor, nn

from benchmarks.agreement import DisagreementError
from benchmarks.decoding import perplexity
from benchmarks.decoding.tasks import SMOLLM2, Task
from benchmarks.runners import kiln_device, kiln_overheads
from benchmarks.worker import silence_libraries, status_bytes, wait_until_idle

# How far below eager's best logit a greedy choice may be. Near ties go either way in bfloat16.
LOGIT_MARGIN = 1.0
# As in Q4_0.
GROUP_SIZE = 32


def text_tokens() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2.repository)
    return torch.tensor(tokenizer(perplexity.text(), verbose=False).input_ids)


def load(bits: int, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    """`dtype` is that of the activations, and of the weights unless they are quantized."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2.repository, dtype=dtype)
    # Every call must make all its tokens.
    model.generation_config.eos_token_id = None
    if bits < 16:
        quantize(model, bits)
    return model.to(device).eval()


def quantize(model: transformers.PreTrainedModel, bits: int) -> None:
    """As in llama.cpp's formats, the embedding and the head share one table of 8 bits."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layers = {8: Int8WeightOnlyConfig(), 4: PrototypeInt4WeightOnlyConfig(GROUP_SIZE)}[bits]
    quantize_(model.model.layers, layers)
    quantize_(model.lm_head, Int8WeightOnlyConfig())
    model.model.embed_tokens.weight = model.lm_head.weight


def unpack_int4(layer: nn.Linear) -> None:
    """For the reference, since ATen's kernel for 4 bits is scalar unless it gets bfloat16."""
    weight = layer.weight
    scales, zeros = weight.scale_and_zero.float().repeat_interleave(GROUP_SIZE, 0).unbind(2)
    # With scales of one and an identity for input, that kernel gives the levels exactly.
    unit = torch.tensor([1, 0], dtype=torch.bfloat16).expand(weight.scale_and_zero.shape)
    identity = torch.eye(layer.in_features, dtype=torch.bfloat16)
    levels = torch.ops.aten._weight_int4pack_mm_for_cpu(
        identity, weight.qdata, GROUP_SIZE, unit.contiguous()
    )
    layer.weight = nn.Parameter((levels * scales + zeros).T.to(weight.dtype))


def weight_bytes(model: nn.Module) -> int:
    def held_by(tensor: Tensor) -> int:
        if not hasattr(tensor, "__tensor_flatten__"):
            return tensor.nbytes
        return sum(held_by(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])

    return sum(map(held_by, model.parameters()))


def check_greedy(reference: transformers.PreTrainedModel, tokens: Tensor, new: int) -> None:
    """Eager is fed the same tokens, so that one near tie does not make the two diverge."""
    with torch.no_grad():
        logits = reference(input_ids=tokens[None, :-1], logits_to_keep=new).logits[0].float()
    shortfalls = logits.amax(1) - logits[range(new), tokens[-new:]]
    if not shortfalls.max() <= LOGIT_MARGIN:
        raise DisagreementError(
            f"kiln's new token {shortfalls.argmax()} is {shortfalls.max():.3g} under eager's"
            f" best logit, and {LOGIT_MARGIN} is allowed"
        )


@dataclass(frozen=True)
class Turn:
    seconds: list[float]
    replayed_calls: int
    # Above the empty process.
    resident_bytes: int


@dataclass
class Generator:
    bits: int
    dtype: torch.dtype
    tokens: Tensor
    model: transformers.PreTrainedModel
    empty_bytes: int
    # Each different result, and how many of its tokens are new.
    results: dict[tuple[int, ...], int] = field(default_factory=dict)


# All below runs in the worker.
_generator: Generator


def set_up(bits: int, dtype: torch.dtype, tokens: list[int]) -> int:
    """Returns the weights' bytes."""
    import torch_kiln

    silence_libraries()
    # An empty process has imported all that the model needs, and has compiled a kernel.
    transformers.LlamaForCausalLM  # noqa: B018
    if bits < 16:
        import torchao.prototype.quantization.int4  # noqa: F401
    (torch.ones(8, device=kiln_device()) * 2).cpu()
    empty_bytes = _resident_bytes()

    model = load(bits, dtype, kiln_device())
    torch.accelerator.empty_cache()
    torch_kiln.replay_generation(model)
    global _generator
    _generator = Generator(bits, dtype, torch.tensor(tokens), model, empty_bytes)
    return weight_bytes(model)


def take_turn(task: Task) -> Turn:
    """`generate()` needs a token to start from, and makes at least one."""
    prompt, new = _generator.tokens[None, : task.prompt_tokens or 1], task.new_tokens or 1
    before, seconds = kiln_overheads(), []
    for _ in range(task.repeats):
        start = time.perf_counter()
        ids = prompt.to(kiln_device())
        result = _generator.model.generate(ids, max_new_tokens=new, do_sample=False)[0].tolist()
        seconds.append(time.perf_counter() - start)
        if (made := len(result) - prompt.shape[1]) != new:
            raise DisagreementError(f"kiln made {made} tokens, and {new} were asked for")
        _generator.results[tuple(result)] = new
    replayed_calls = kiln_overheads().since(before).replayed_calls
    turn = Turn(seconds, replayed_calls, _resident_bytes() - _generator.empty_bytes)
    wait_until_idle()
    return turn


def trimmed_bytes() -> int:
    """Above the empty process, once glibc has returned what is freed, as the float weights are."""
    ctypes.CDLL(None).malloc_trim(0)
    return _resident_bytes() - _generator.empty_bytes


def check_results() -> None:
    """Against the same weights in eager. This comes last, since it takes memory."""
    reference = load(_generator.bits, _generator.dtype, torch.device("cpu"))
    if _generator.bits == 4:
        for layer in reference.model.layers.modules():
            if isinstance(layer, nn.Linear):
                unpack_int4(layer)
    for tokens, new in _generator.results.items():
        check_greedy(reference, torch.tensor(tokens), new)


def own_perplexity(chunks: int) -> float:
    return perplexity.perplexity(_generator.model, perplexity.split(_generator.tokens, chunks))


def _resident_bytes() -> int:
    gc.collect()
    return status_bytes("VmRSS")

"""ONNX Runtime and OpenVINO, each at its best setting for one request at a time."""

import logging
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.cache import cached
from benchmarks.predictor import Predictor

Predict = Callable[[np.ndarray], np.ndarray]
Engine = Callable[[Predictor], Predict]


class OneOutput(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.output = predictor.model(), predictor.output

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.model(x), self.output)


def exported(predictor: Predictor) -> Path:
    """Each size is fixed unless the inputs differ in it."""
    shapes = (each.shape for each in predictor.inputs)
    sizes = [str(own[0]) if len(set(own)) == 1 else "n" for own in zip(*shapes, strict=True)]

    def export(path: Path) -> None:
        # The tracer exports ten times as fast as Dynamo, and the engines run its graph as fast.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                OneOutput(predictor).eval(),
                (predictor.inputs[0],),
                path,
                input_names=["input"],
                dynamic_axes={"input": {i: f"n{i}" for i, size in enumerate(sizes) if size == "n"}},
                opset_version=17,
                dynamo=False,
            )

    return cached(f"{predictor.name}-{'x'.join(sizes)}.onnx", export)


def derived(source: Path, kind: str, write: Callable[[Path], object]) -> Path:
    return cached(f"{source.stem}-{kind}-{version('onnxruntime')}.onnx", write)


def fused(predictor: Predictor) -> Path:
    """By ONNX Runtime's optimizer for transformers."""
    source = exported(predictor)

    def fuse(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        config = predictor.model().config
        sizes = config.num_attention_heads, config.hidden_size
        model = optimize_model(str(source), config.model_type, *sizes, opt_level=0)
        model.save_model_to_file(str(path))

    return derived(source, "fused", fuse)


def quantized(source: Path) -> Path:
    """As torchao does it: only the linear layers, with a scale for each of their outputs."""

    def quantize(path: Path) -> None:
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)  # Its advice to optimize first.
        quantize_dynamic(
            source,
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            # Shape inference does not know the fused operators.
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )

    return derived(source, "int8", quantize)


def onnx_runtime(export: Callable[[Predictor], Path], predictor: Predictor) -> Predict:
    import onnxruntime

    path = quantized(export(predictor)) if predictor.is_int8 else export(predictor)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"input": x})[0]


def open_vino(predictor: Predictor) -> Predict:
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        # Its default is bfloat16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    model = openvino.Core().compile_model(exported(predictor), "CPU", options)
    request = model.create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]

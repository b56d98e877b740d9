"""Loads checkpoints with vLLM's own code, from its CUDA wheel, on a CPU. It runs in vLLM's venv.

    python vllm_loader.py GROUPS.json

The file holds lists of arguments for `vllm serve`, in groups.
What vLLM made of each folder is saved beside it, as FOLDER.vllm.pt.
The config detection, model classes, name mapping, weight loaders, scale fusion and routers are vLLM's, and so are
the torch and emulation kernels of linear layers. Attention, Marlin and the experts' products are stood in for.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
)

import torch
import vllm.model_executor.models.transformers  # noqa: F401 - imported once, before the forks
import vllm_compressed
from torch.nn import functional
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.attention import Attention, mla_attention
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    RoutedExperts,
    unquantized_fused_moe_method,
)
from vllm.model_executor.layers.fused_moe import config as fused_moe_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

TOKENS = torch.arange(40, 72)
SERVE_FLAGS = argparse.ArgumentParser()
SERVE_FLAGS.add_argument("--dtype", default="auto")
SERVE_FLAGS.add_argument("--trust-remote-code", action="store_true")


def stand_in_for_attention():
    cached = {}

    def attend(layer, query, key, value, *_, **__):
        if key is None:  # Gemma 4 reuses an earlier layer's
            key, value = cached[layer.kv_sharing_target_layer_name]
        cached[layer.layer_name] = key, value
        heads = [part.reshape(len(part), -1, layer.head_size).transpose(0, 1) for part in (query, key, value)]
        visible = torch.ones(len(query), len(query), dtype=torch.bool).tril()
        if layer.sliding_window:
            visible = visible.triu(1 - layer.sliding_window)
        output = functional.scaled_dot_product_attention(
            *(part.float() for part in heads), visible, scale=layer.impl.scale, enable_gqa=True
        )
        return output.transpose(0, 1).flatten(1).to(query.dtype)

    Attention.forward = attend
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
    # The CPU has no attention backend for DeepSeek's kind of cache in FP8. Its layers are only loaded.
    mla_attention.get_attn_backend = lambda *_, **__: CPUMLABackend


def stand_in_for_images():
    """Vision models import torchvision, which has no build for this torch. No image is ever processed."""
    for name in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules[f"torchvision{name}"] = MagicMock(__spec__=ModuleSpec(f"torchvision{name}", None))


def choose_linear_kernels():
    def cast_to_fp8(values, scale):
        return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    _custom_ops.scaled_fp8_quant = cast_to_fp8
    # On a CPU with BF16 instructions, vLLM would repack Mamba's weights with a kernel that this wheel lacks.
    del _custom_ops.causal_conv1d_weight_pack
    torch.ops._C.gelu_new = None  # looked up, though torch's own is used
    kernels._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [
        kernels.PerTensorTorchFP8ScaledMMLinearKernel,
        kernels.ChannelWiseTorchFP8ScaledMMLinearKernel,
    ]
    kernels._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [kernels.EmulationMxfp8LinearKernel]
    modelopt.expose_input_quant_key = lambda *_: None  # it would fuse a CUDA activation kernel

    class WeightOnlyNvfp4:
        """Stands in for Marlin."""

        def process_weights_after_loading(self, layer):
            pass

        def apply_weights(self, layer, x, bias):
            weight = dequantize_to_dtype(
                layer.weight, layer.weight_scale, layer.weight_global_scale, x.dtype, swizzle=False
            )
            return functional.linear(x, weight, bias)

    def select_kernel(spec, layer, *args, real=modelopt.select_linear_kernel, **kwargs):
        if spec.activation is None:
            return WeightOnlyNvfp4()
        return real(spec, layer, *args, **kwargs)

    class Nvfp4(kernels.EmulationNvFp4LinearKernel):
        """Takes a batch dimension too, as the GPU's kernels do."""

        def apply_weights(self, layer, x, bias=None):
            return super().apply_weights(layer, x.flatten(0, -2), bias).unflatten(0, x.shape[:-1])

    kernels._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [Nvfp4]
    modelopt.select_linear_kernel = select_kernel
    vllm_compressed.stand_in_for_linears(WeightOnlyNvfp4)

    # vLLM makes room for input scales that weight-only NVFP4 does not use. Strict loading would demand them.
    def create_experts(method, layer, *args, real=modelopt.ModelOptNvFp4FusedMoE.create_weights, **kwargs):
        real(method, layer, *args, **kwargs)
        if method.use_a16:
            del layer.w13_input_scale, layer.w2_input_scale

    modelopt.ModelOptNvFp4FusedMoE.create_weights = create_experts
    modelopt._DropInputScale.extra_weights = lambda *_: None


def stand_in_for_experts():
    """Each method leaves the layer's decoded weights in `layer.decoded`, and one loop multiplies by them."""

    def keep_plain(_, layer):
        layer.decoded = layer.w13_weight, layer.w2_weight

    def decode_fp8(_, layer, first, second, first_scale, second_scale, *input_scales):
        assert all(scale > 0 for scale in input_scales)
        layer.decoded = (
            first.float() * first_scale.view(-1, 1, 1),
            second.float() * second_scale.view(-1, 1, 1),
        )

    def decode_nvfp4(method, layer):
        # The kernels take the gate's scale for the up projection too.
        layer.w13_weight_scale_2.copy_(layer.w13_weight_scale_2[:, :1].clone())
        layer.decoded = method.dequantize_weight(layer)

    def decode_mxfp8(method, layer):
        method._check_weight_dtypes(layer)
        method._dequant_mxfp8_weights_to_bf16(layer)
        keep_plain(method, layer)

    def run(layer, x, topk_weights, topk_ids, **_):
        output = torch.zeros(x.shape, dtype=torch.float32)
        for expert, (first, second) in enumerate(zip(*layer.decoded, strict=True)):
            share = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
            before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
            inner = (x.float() * before) @ first.float().T
            if layer.activation.is_gated:
                gate, up = inner.chunk(2, dim=1)
                inner = functional.silu(gate) * up
            else:
                inner = inner.relu().square()
            output += after * (inner @ second.float().T)
        return output.to(x.dtype)

    plain = unquantized_fused_moe_method
    plain.select_unquantized_moe_backend = lambda **_: (plain.UnquantizedMoeBackend.TRITON, None)
    modelopt.select_fp8_moe_backend = lambda **_: (modelopt.Fp8MoeBackend.TRITON, None)
    modelopt.select_mxfp8_moe_backend = lambda **_: (modelopt.Fp8MoeBackend.EMULATION, None)
    modelopt.select_nvfp4_moe_backend = lambda **_: (modelopt.NvFp4MoeBackend.EMULATION, None)
    plain.UnquantizedFusedMoEMethod.process_weights_after_loading = keep_plain
    modelopt.ModelOptFp8MoEMethod._setup_kernel = decode_fp8
    modelopt.ModelOptNvFp4FusedMoE.process_weights_after_loading = decode_nvfp4
    modelopt.ModelOptMxFp8FusedMoE.process_weights_after_loading = decode_mxfp8
    FusedMoEMethodBase.is_monolithic = False
    plain.UnquantizedFusedMoEMethod.is_monolithic = False
    # Experts without a gate, as Nemotron's, are refused off the GPU.
    fused_moe_config.current_platform = MagicMock(
        wraps=fused_moe_config.current_platform, is_xpu=lambda: True
    )
    RoutedExperts._ensure_moe_quant_config_init = lambda _: None
    RoutedExperts.forward_modular = run
    vllm_compressed.stand_in_for_experts()


def load(folder, flags):
    """As `vllm serve` does, except that a weight or scale which the files do not supply is an error."""
    config = EngineArgs(
        model=str(folder),
        **vars(SERVE_FLAGS.parse_args(flags)),
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        max_model_len=64,
        compilation_config={"custom_ops": ["none"]},
        model_loader_extra_config={"enable_weights_track": True},
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(
                1, 0, f"file://{tempfile.mkdtemp(dir=folder.parent)}/store", 0, "gloo"
            )
            initialize_model_parallel()
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        quantization = config.quant_config
        result = {
            "version": version("vllm"),
            "kv_cache": config.cache_config.cache_dtype,
            "min_capability": quantization.get_min_capability() if quantization else None,
            "key_scales": [layer._k_scale_float for layer in model.modules() if isinstance(layer, Attention)],
            "layers": probe_layers(model),
        }
        if quantization and quantization.get_name() == "compressed-tensors":
            result["schemes"] = vllm_compressed.schemes_by_capability(model, quantization)
            result["kernel_limits"] = vllm_compressed.kernel_limits()
        if runs_on_a_cpu(model, config):
            with set_forward_context(None, config):
                hidden = model(input_ids=TOKENS, positions=torch.arange(len(TOKENS)))
                result["logits"] = model.compute_logits(hidden).float()
    return result


def runs_on_a_cpu(model, config):
    """Mamba's layers and their like, DeepSeek's attention, MiniMax's router and gpt-oss need a GPU's kernels."""
    has_gpu_layers = any(
        isinstance(layer, MambaBase | mla_attention.MLAAttention) for layer in model.modules()
    )
    return not has_gpu_layers and config.model_config.hf_config.model_type not in ("minimax_m2", "gpt_oss")


def probe_layers(model):
    """Each linear layer's weight, as its own kernel shows it when given the identity. Experts come as decoded."""
    weights = {}
    for name, layer in model.named_modules():
        if isinstance(layer, RoutedExperts):
            weights[f"{name}.w13"], weights[f"{name}.w2"] = (stack.flatten(0, 1) for stack in layer.decoded)
        elif (
            isinstance(layer, LinearBase | ParallelLMHead)
            and (weight := getattr(layer, "weight_packed", getattr(layer, "weight", None))).dim() == 2
            and weight.numel()
        ):
            width = layer.input_size if isinstance(layer, LinearBase) else layer.embedding_dim
            size = largest_input(layer)
            identity = torch.eye(width, dtype=layer.params_dtype)
            weights[name] = layer.quant_method.apply(layer, identity * size, None).T / size
    return {name: weight.float() for name, weight in weights.items()}


def largest_input(layer):
    """The top of the calibrated range, which is neither clipped nor rounded."""
    if hasattr(layer, "input_global_scale"):
        return float(layer.input_global_scale) * 448 * 6
    return float(layer.input_scale) * 448 if getattr(layer, "input_scale", None) is not None else 7 / 8


def load_group(commands):
    for folder, *flags in commands:
        try:
            result = load(Path(folder), flags)
        except Exception:
            result = {"refusal": traceback.format_exc()}
        torch.save(result, f"{folder}.vllm.pt")


if __name__ == "__main__":
    registry._run_in_subprocess = lambda inspect: inspect()
    stand_in_for_attention()
    stand_in_for_images()
    choose_linear_kernels()
    stand_in_for_experts()
    for group in json.loads(Path(sys.argv[1]).read_text()):
        # vLLM keeps state in its classes, which must not pass from one architecture to the next.
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            load_group(group)
            os._exit(0)

"""Quantized copies of any checkpoint, model or head, made by other people's code.

Each copy comes with a twin: a float checkpoint of the weights that the library reads back from it.
"""

import json
import shutil

from tests import tiny

FP8 = {"num_bits": 8, "type": "float"}
INT8, INT4 = {"num_bits": 8, "type": "int"}, {"num_bits": 4, "type": "int"}
GROUPS = {"strategy": "group", "group_size": 16}
BY_TOKEN = {"strategy": "token", "dynamic": True}
# name -> weights and input activations, as compressed-tensors describes them
COMPRESSED = {
    "fp8 dynamic": (FP8 | {"strategy": "channel"}, FP8 | BY_TOKEN),
    "fp8 static": (FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"}),
    "fp8 block": (FP8 | {"strategy": "block", "block_structure": [24, 16]}, None),
    "w8a8": (INT8 | {"strategy": "channel"}, INT8 | BY_TOKEN),
    "w8a8 static": (INT8 | {"strategy": "channel"}, INT8 | {"symmetric": False}),
    "w8a16 asymmetric": (INT8 | GROUPS | {"symmetric": False}, None),
    "w4a16": (INT4 | GROUPS, None),
    "w4a16 asymmetric": (INT4 | GROUPS | {"symmetric": False}, None),
    "w4a16 by tensor": (INT4 | {"strategy": "tensor", "symmetric": False}, None),
}
# For the benchmarks. 64 divides every width of SmolLM2.
REAL_SIZED = {"w4a16 in groups of 64": (INT4 | GROUPS | {"group_size": 64}, None)}
OTHERS = ["w4a16 shuffled", "fine-grained fp8", "gptq", "gptq v2 shuffled", "gptq 8-bit", "awq"]
SCHEMES = [*COMPRESSED, *OTHERS]


def quantize(source, folder, scheme, skip=("embed_tokens",)):
    """Write `folder` and its twin, and return both. Modules that end with one of `skip` stay."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(source / "model.safetensors")
    weights = {
        name.removesuffix(".weight"): tensors.pop(name)
        for name in list(tensors)
        if tensors[name].ndim == 2 and not name.removesuffix(".weight").endswith(skip)
    }
    write = _other if isinstance(scheme, str) and scheme in OTHERS else _compressed
    stored, floats, config = write(weights, scheme)
    twin = folder.with_name(f"{folder.name}-twin")
    for copy, own in ((folder, stored), (twin, {f"{k}.weight": x for k, x in floats.items()})):
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors", "training"))
        contents = {name: x.contiguous().clone() for name, x in (tensors | own).items()}
        save_file(contents, copy / "model.safetensors", {"format": "pt"})
    tiny.edit_config(folder, quantization_config=config)
    return folder, twin


def _compressed(weights, scheme):
    """`scheme` is a name, or a mapping from targets to names."""
    import torch
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = torch.nn.Module()
    for name, weight in weights.items():
        parent = model
        for part in name.split(".")[:-1]:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        parent.add_module(name.rpartition(".")[2], linear)
    groups = {
        f"group_{index}": dict(
            zip(("weights", "input_activations"), (COMPRESSED | REAL_SIZED)[name], strict=True)
        )
        | {"targets": [target]}
        for index, (target, name) in enumerate(
            ({"Linear": scheme} if isinstance(scheme, str) else scheme).items()
        )
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name in weights:
        _calibrate(model.get_submodule(name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: x.clone() for name, x in model.state_dict().items()}
    config = json.loads(compressor.quantization_config.model_dump_json())
    compressor.decompress_model(model)
    return stored, {name: model.get_submodule(name).weight.data for name in weights}, config


def _calibrate(linear):
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams

    args, (outputs, inputs) = linear.quantization_scheme.weights, linear.weight.shape
    block = args.block_structure or (
        outputs if args.strategy == "tensor" else 1,
        args.group_size or inputs,
    )

    def largest(x):
        return torch.nn.functional.max_pool2d(x[None], block, ceil_mode=True)[0]

    scale, zero = calculate_qparams(-largest(-linear.weight), largest(linear.weight), args)
    for name, value in (("weight_scale", scale), ("weight_zero_point", zero)):
        if hasattr(linear, name):
            getattr(linear, name).data.copy_(value.reshape(getattr(linear, name).shape))
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(0.1)


def _other(weights, scheme):
    import torch

    torch.manual_seed(0)
    write = {"w4a16": _shuffled, "fine-grained": _fine_grained, "gptq": _gptq, "awq": _awq}
    stored, floats = {}, {}
    for name, weight in weights.items():
        own, floats[name], config = write[scheme.split()[0]](weight, scheme)
        stored |= {f"{name}.{suffix}": x for suffix, x in own.items()}
    return stored, floats, config


def _shuffled(weight, _):
    """The library no longer writes `weight_g_idx`, so its columns are moved afterwards."""
    import torch
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    order = torch.randperm(weight.shape[1])
    stored, floats, config = _compressed({"x": weight[:, order]}, "w4a16 asymmetric")
    own, back = {name[2:]: x for name, x in stored.items()}, order.argsort()
    codes = unpack_from_int32(own["weight_packed"], 4, weight.shape)
    own["weight_packed"] = pack_to_int32(codes[:, back], 4)
    own["weight_g_idx"] = (back // 16).int()
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return own, floats["x"][:, back], config


def _fine_grained(weight, _):
    import torch
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    stored, _, _ = _compressed({"x": weight}, "fp8 block")
    own = {"weight": stored["x.weight"], "weight_scale_inv": stored["x.weight_scale"]}
    reader = FP8BlockDequantizer(targets=["x"], weight_block_size=(24, 16), dtype=torch.float32)
    floats = reader.process({f"x.{name}": x for name, x in own.items()})["x.weight"]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [24, 16]}
    return own, floats, config


def _signed_parts(weight, bits):
    """Return the library's signed `[O, I]` codes, `[O, G]` zeros and scales, and their weight."""
    from compressed_tensors.compressors import unpack_from_int32

    stored, floats, _ = _compressed({"x": weight}, f"w{bits}a16 asymmetric")
    scales = stored["x.weight_scale"]
    codes = unpack_from_int32(stored["x.weight_packed"], bits, weight.shape)
    zeros = unpack_from_int32(stored["x.weight_zero_point"], bits, scales.shape, packed_dim=0)
    return codes, zeros, scales, floats["x"]


def _gptq(weight, scheme):
    """GPTQ packs its words as compressed-tensors does, but transposed."""
    import torch
    from compressed_tensors.compressors import pack_to_int32

    bits, shuffled, v2 = 8 if "8" in scheme else 4, "shuffled" in scheme, "v2" in scheme
    order = (torch.randperm if shuffled else torch.arange)(weight.shape[1])
    codes, zeros, scales, floats = _signed_parts(weight[:, order], bits)
    back = order.argsort()
    own = {
        "qweight": pack_to_int32(codes[:, back], bits).T,
        "qzeros": pack_to_int32(zeros.T - int(not v2), bits),
        "scales": scales.T,
        "g_idx": (back // 16).int(),
        "bias": torch.zeros(len(weight)),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 16, "desc_act": shuffled}
    return own, floats[:, back], config | ({"checkpoint_format": "gptq_v2"} if v2 else {})


def _awq(weight, _):
    """The twin comes from the library's own reading of these words."""
    import torch
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    def words(x):
        x = torch.nn.functional.pad(x.T, (0, -len(x) % 8))
        return pack_to_int32(x.reshape(len(x), -1, 4, 2).transpose(2, 3).flatten(1), 4)

    codes, zeros, scales, floats = _signed_parts(weight, 4)
    own = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
    read = AutoAWQConverter(group_size=16).process({f"x.{name}": x for name, x in own.items()})
    assert unpack_from_int32(read["x.weight_packed"], 4, weight.shape)[: len(codes)].equal(codes)
    assert unpack_from_int32(read["x.weight_zero_point"], 4, zeros.shape, 0).equal(zeros)
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True}
    return own, floats, config | {"version": "GEMM"}

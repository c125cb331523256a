"""Choosing a checkpoint's scheme, from its own config alone."""

from collections.abc import Mapping
from typing import Any

from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.quantization.compressed_tensors import CompressedTensors
from jspec.checkpoints.quantization.fp8 import Fp8
from jspec.checkpoints.quantization.gptq import Awq, Gptq
from jspec.checkpoints.quantization.modelslim import DESCRIPTION, ModelSlim
from jspec.checkpoints.quantization.mxfp4 import Mxfp4
from jspec.checkpoints.quantization.scheme import AT_LOAD, AtLoad, Scheme, Spellings
from jspec.errors import JspecError, check_choice, check_object, located

METHODS = ("compressed-tensors", "fp8", "gptq", "awq", "modelopt", "mxfp4")
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")  # The last is MLX's.
# Some quantizers describe a checkpoint in a file of their own, and leave config.json as it was.
OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def check_quantization(name: str, value: object) -> str | None:
    if value not in (None, *AT_LOAD):
        raise JspecError(
            f'{name} must be "int8", "int4" or None, not {value!r}. A checkpoint that is already '
            "quantized needs none."
        )
    return None if value is None else str(value)


def choose_scheme(
    source: Source,
    at_load: str | None = None,
    spellings: Spellings = lambda name: [
        name,
        f"model.{name}",
        name.replace("model.", "model.language_model.", 1),
    ],
) -> Scheme:
    if not (found := _description(source)):
        # A model loses most by a 4-bit LM head. A drafter's only changes what is accepted.
        return AtLoad(at_load, "int8" if source.role == "model" else None) if at_load else Scheme()
    where, written = found
    with located(where):
        written = check_object("It", written)
        scheme = ModelSlim(written) if where.endswith(DESCRIPTION) else _scheme(written, spellings)
    if at_load:
        raise JspecError(
            f"The {source.role} is already quantized ({where}); leave out {at_load!r}."
        )
    return scheme


def quantization_file(source: Source) -> str | None:
    """Return where a checkpoint says that it is quantized, if it does."""
    found = _description(source)
    return found[0] if found else None


def in_mxfp4(source: Source) -> bool:
    _, written = _description(source) or ("", None)
    return isinstance(written, dict) and written.get("quant_method") == "mxfp4"


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    text = config.get("text_config")
    return plain | {"text_config": without_quantization(text)} if text else plain


def _description(source: Source) -> tuple[str, Any] | None:
    if (path := source.folder / DESCRIPTION).exists():  # config.json may describe its source.
        return str(path), read_json(path)
    config = read_json(source.config_file)
    for section in (config, check_object("text_config", config.get("text_config"))):
        for key in CONFIG_KEYS:
            if section.get(key):
                return f"{source.config_file}: {key}", section[key]
    for name, method in OWN_FILES.items():
        if (path := source.folder / name).exists():
            return str(path), {"quant_method": method} | read_json(path)
    return None


def _scheme(written: Mapping[str, Any], spellings: Spellings) -> Scheme:
    method = written.get("quant_method") or ("modelopt" if "quant_algo" in written else None)
    method = method and str(method).lower()
    if method is None:
        raise JspecError(
            f"It names no quant_method, as with MLX. jspec reads {', '.join(METHODS)}."
        )
    if method.startswith("modelopt"):
        section = check_object("quantization", written.get("quantization", written))
        # With no algorithm, only the cache is quantized, and no matrix has a scale.
        algorithm = str(
            section.get("quant_algo") or (None if section.get("config_groups") else "FP8")
        )
        check_choice("ModelOpt's quant_algo", algorithm.upper(), MODELOPT_ALGORITHMS)
        return Fp8({})
    check_choice("quant_method", method, METHODS)
    if method == "mxfp4":
        return Mxfp4()
    if method in ("fp8", "awq"):
        return Fp8(written) if method == "fp8" else Awq(written)
    return Gptq(written, spellings) if method == "gptq" else CompressedTensors(written, spellings)

"""Choosing a checkpoint's scheme, from its own config alone."""

from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.quantization.compressed_tensors import CompressedTensors, Spellings
from jspec.checkpoints.quantization.fp8 import Fp8
from jspec.checkpoints.quantization.gptq import Awq, Gptq
from jspec.checkpoints.quantization.modelslim import DESCRIPTION, ModelSlim
from jspec.checkpoints.quantization.scheme import Int8AtLoad, Scheme
from jspec.errors import JspecError, check_choice, check_object, located

METHODS = ("compressed-tensors", "fp8", "gptq", "awq")


def check_quantization(name: str, value: object) -> str | None:
    if value not in (None, "int8"):
        raise JspecError(
            f'{name} must be "int8" or None, not {value!r}. A checkpoint that is already quantized '
            "needs neither."
        )
    return None if value is None else "int8"


def choose_scheme(
    source: Source,
    at_load: str | None = None,
    spellings: Spellings = lambda name: [
        name,
        f"model.{name}",
        name.replace("model.", "model.language_model.", 1),
    ],
) -> Scheme:
    description, config = source.folder / DESCRIPTION, read_json(source.config_file)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    if not (description.exists() or config.get(key)):
        return Int8AtLoad() if at_load else Scheme()
    if at_load:
        raise JspecError(f"The {source.role} is already quantized; leave out {at_load!r}.")
    if description.exists():  # config.json may still describe the source checkpoint.
        content = read_json(description)
        with located(str(description)):
            return ModelSlim(content)
    with located(f"{source.config_file}: {key}"):
        written = check_object("It", config[key])
        method = written.get("quant_method")
        method = check_choice("quant_method", method and str(method).lower(), METHODS)
        if method == "compressed-tensors":
            return CompressedTensors(written, spellings)
        return {"fp8": Fp8, "gptq": Gptq, "awq": Awq}[method](written)

"""How compressed-tensors, GPTQ and AWQ store a layer. Each is read into a `QuantizedWeight`, and the first is written.

All three fill their words from the lowest bits up, so the bytes of a word are codes, or pairs of codes as ours are.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.quantized import FP8, MIDDLE_OF_4_BITS, QuantizedWeight, paired, unpaired

COMPRESSED_TENSORS = "compressed-tensors"
WORD_BITS = 32
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight consecutive outputs lies

Layer = Mapping[str, Tensor]  # by what follows the layer's name


class StoredFormat(NamedTuple):
    settings: Mapping[str, Any]  # a checkpoint's `quantization_config`

    @classmethod
    def of(cls, config: Any) -> "StoredFormat | None":
        settings = getattr(config, "quantization_config", None) or {}
        stored = cls(settings if isinstance(settings, dict) else settings.to_dict())
        return stored if stored.method in (COMPRESSED_TENSORS, "gptq", "awq") else None

    @property
    def method(self) -> str | None:
        return self.settings.get("quant_method")

    @property
    def schemes(self) -> list[Mapping[str, Any]]:
        """Each way in which weights are quantised, in compressed-tensors' words."""
        if self.method == COMPRESSED_TENSORS:
            groups = (self.settings.get("config_groups") or {}).values()
            return [group["weights"] for group in groups if group.get("weights")]
        size = self.settings.get("group_size", 128)
        scheme = {"num_bits": self.settings.get("bits", 4), "group_size": size if size > 0 else None}
        return [scheme | {"actorder": "group" if self.settings.get("desc_act") else None}]

    @property
    def bits(self) -> int | None:
        return min((scheme["num_bits"] for scheme in self.schemes), default=None)

    def likely_scheme(self, layer: str) -> Mapping[str, Any]:
        """For estimates, which have no tensors to look at. Our saves list their layers by name."""
        groups = (self.settings.get("config_groups") or {}).values()
        return next((group["weights"] for group in groups if layer in group.get("targets", ())), self.schemes[0])

    @property
    def packing(self) -> str:
        if self.method == "awq":
            named = self.settings.get("version") or self.settings.get("format") or "gemm"
        else:
            named = self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq"
        return str(named).lower()

    def unsupported(self) -> str | None:
        """What the checkpoint has that would be misread."""
        for scheme in self.schemes:
            kind = (scheme["num_bits"], scheme.get("type", "int"))
            if kind not in ((4, "int"), (8, "int"), (8, "float")) or (self.method == "awq" and kind[0] != 4):
                return f"weights of {kind[0]}-bit {kind[1]}s"
        sparsity = (self.settings.get("sparsity_config") or {}).get("format", "dense")
        if self.settings.get("transform_config") or self.settings.get("rotation") or sparsity != "dense":
            return "rotated or sparse weights"
        known = ["gemm", "gptq", "gptq_v2", "dense", "mixed-precision"]
        known += [f"{kind}-quantized" for kind in ("int", "float", "naive", "pack")]
        return None if self.packing in known else f"the format {self.packing!r}"

    def layers(self, tensor_names: Iterable[str]) -> set[str]:
        """The tensors tell more than `ignore` and its like, which name the modules of whichever class was quantised."""
        marker = ".weight_scale" if self.method == COMPRESSED_TENSORS else ".qweight"
        return {name.removesuffix(marker) for name in tensor_names if name.endswith(marker)}

    def read(self, layer: Layer) -> QuantizedWeight:
        """Scales of activations are left unread, because only weights stay quantised."""
        is_reordered = all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in self.schemes)
        if is_reordered and not layer.keys() & {"g_idx", "weight_g_idx"} and self.schemes[0].get("group_size"):
            raise KeyError("g_idx")
        if all(scheme.get("symmetric") is False for scheme in self.schemes) and "weight_zero_point" not in layer:
            raise KeyError("weight_zero_point")
        if self.method == COMPRESSED_TENSORS:
            weight = read_compressed(layer, self.schemes)
        elif self.method == "gptq":
            weight = read_gptq(layer, self.schemes[0], has_true_zeros=self.packing == "gptq_v2")
        else:
            weight = read_awq(layer)
        groups = (len(weight.codes), -(-weight.inputs // weight.group_size))
        if weight.scales.shape != groups or (weight.zeros is not None and weight.zeros.shape != groups):
            raise ValueError("its scales or zeros do not fit its codes")
        middle = MIDDLE_OF_4_BITS if weight.bits == 4 else 0
        return weight._replace(zeros=None) if weight.zeros is None or (weight.zeros == middle).all() else weight


def read_compressed(layer: Layer, schemes: Iterable[Mapping[str, Any]]) -> QuantizedWeight:
    scales, zeros = layer["weight_scale"], layer.get("weight_zero_point")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    words = layer.get("weight_packed")
    outputs, inputs = layer["weight"].shape if words is None else layer["weight_shape"].tolist()
    block_rows, group_size = block_of(scales, outputs, inputs, schemes)
    if words is not None:
        bits = 4 if words.shape[1] == -(-inputs * 4 // WORD_BITS) else 8
        codes = codes_of(words, bits)[:, : inputs * bits // 8]
        if zeros is not None and zeros.dtype == torch.int32:  # packed along the outputs
            zeros = numbers_of(zeros.T, bits).T[:outputs]
        elif zeros is not None and bits == 4:
            zeros = zeros + MIDDLE_OF_4_BITS
    elif (codes := layer["weight"]).dtype not in (torch.int8, FP8):
        raise ValueError("it is not compressed. Save the model again with save_compressed=True")

    def for_each_row(values: Tensor) -> Tensor:
        return values.reshape(scales.shape).repeat_interleave(block_rows, dim=0)[:outputs]

    zeros = None if zeros is None or codes.dtype == FP8 else for_each_row(zeros.to(torch.int8))
    return in_groups(QuantizedWeight(codes, for_each_row(scales), group_size, zeros), layer.get("weight_g_idx"))


def block_of(scales: Tensor, outputs: int, inputs: int, schemes: Iterable[Mapping[str, Any]]) -> tuple[int, int]:
    """How many rows and columns share a scale."""
    blocks = [(1, inputs), (outputs, inputs)]
    blocks += [scheme.get("block_structure") or (1, scheme.get("group_size") or inputs) for scheme in schemes]
    for rows, columns in blocks:
        if scales.shape == (-(-outputs // rows), -(-inputs // columns)):
            return rows, columns
    raise ValueError(f"no scheme of the config gives it {list(scales.shape)} scales")


def read_gptq(layer: Layer, scheme: Mapping[str, Any], has_true_zeros: bool) -> QuantizedWeight:
    words, zero_words, scales = layer["qweight"], layer["qzeros"], layer["scales"].T
    bits = zero_words[0].nbytes * 8 // len(scales)  # a layer may differ from the config
    if bits not in (4, 8):
        raise ValueError(f"it has {bits} bits")
    if not has_true_zeros:  # the first format subtracts 1 from each zero, borrowing from the next in its word
        zero_words = zero_words.view(torch.int32) + (0x11111111 if bits == 4 else 0x01010101)
    weight = QuantizedWeight(codes_of(words.T, bits), scales, 0, numbers_of(zero_words, bits).T)
    groups = layer.get("g_idx")
    group_size = scheme["group_size"] or weight.inputs if groups is None else int((groups == 0).sum())
    return in_groups(weight._replace(group_size=group_size), groups)


def read_awq(layer: Layer) -> QuantizedWeight:
    def by_output(words: Tensor) -> Tensor:  # (rows, outputs / 8) -> (outputs, rows)
        return numbers_of(words, 4).unflatten(1, (-1, len(AWQ_PLACES)))[..., AWQ_PLACES].flatten(1).T

    words, scales = layer["qweight"], layer["scales"]
    codes = paired(by_output(words))
    return QuantizedWeight(codes, scales.T, len(words) // len(scales), by_output(layer["qzeros"]))


def codes_of(words: Tensor, bits: int) -> Tensor:
    """Rows of words as rows of our codes. Stored codes are unsigned, and ours of 8 bits are not."""
    stored = words.flatten().view(torch.uint8).view(len(words), -1)
    return stored if bits == 4 else (stored ^ 128).view(torch.int8)


def numbers_of(words: Tensor, bits: int) -> Tensor:
    """Like `codes_of`, but with a byte for each code."""
    return unpaired(codes_of(words, bits)).view(torch.int8) if bits == 4 else codes_of(words, bits)


def words_of(pairs: Tensor) -> Tensor:
    return F.pad(pairs, (0, -pairs.shape[1] % 4)).flatten().view(torch.int32).view(len(pairs), -1)


def in_groups(weight: QuantizedWeight, groups: Tensor | None) -> QuantizedWeight:
    """With the columns sorted by `groups`, which says whose scale each of them takes."""
    if groups is None or (groups < 0).all():
        return weight
    consecutive = torch.arange(weight.inputs, device=groups.device) // weight.group_size
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, consecutive):
        raise ValueError("its groups differ in size")
    if torch.equal(groups.long(), consecutive):
        return weight
    codes = paired(unpaired(weight.codes)[:, order]) if weight.bits == 4 else weight.codes[:, order]
    return weight._replace(codes=codes, order=order)


def compressed_layer(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The opposite of `read_compressed`. 8 bits are not packed, which spares a copy."""
    codes, zeros, layer = weight.codes, weight.zeros, {"weight_scale": weight.scales}
    if weight.order is not None:
        places = weight.order.argsort()
        codes = paired(unpaired(codes)[:, places]) if weight.bits == 4 else codes[:, places]
        layer["weight_g_idx"] = (places // weight.group_size).int()
    if weight.bits == 8:
        return layer | {"weight": codes} | ({} if zeros is None else {"weight_zero_point": zeros})
    if zeros is not None:
        layer["weight_zero_point"] = words_of(paired(F.pad(zeros.T, (0, len(zeros) % 2)))).T.contiguous()
    return layer | {"weight_packed": words_of(codes), "weight_shape": torch.tensor([len(codes), weight.inputs])}


def compressed_settings(weights: Mapping[str, QuantizedWeight]) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint that holds these layers."""
    targets = defaultdict(list)
    for name, weight in weights.items():
        has_groups = weight.scales.shape[1] > 1
        scheme = {
            "num_bits": weight.bits,
            "type": "float" if weight.codes.dtype == FP8 else "int",
            "symmetric": weight.zeros is None,
            "strategy": "group" if has_groups else "channel",
            "group_size": weight.group_size if has_groups else None,
            "actorder": None if weight.order is None else "group",
        }
        targets["pack-quantized" if weight.bits == 4 else "naive-quantized", tuple(scheme.items())].append(name)
    formats = {packing for packing, _ in targets}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"targets": names, "weights": dict(scheme), "format": packing}
            for index, ((packing, scheme), names) in enumerate(targets.items())
        },
    }

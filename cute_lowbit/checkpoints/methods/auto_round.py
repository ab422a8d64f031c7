"""auto-round's own format: the layout of GPTQ or of AWQ, with settings for each layer in `extra_config`."""

from cute_lowbit.checkpoints.methods import awq, gptq, provenance
from cute_lowbit.checkpoints.methods.base import Builder, Slot
from cute_lowbit.checkpoints.methods.converted import Converted, Scheme
from cute_lowbit.checkpoints.methods.settings import Rules, Settings
from cute_lowbit.formats.gptq.config import Config, Zeros, encode_zeros, read_zeros
from cute_lowbit.formats.gptq.fields import BITS

_OF_A_LAYER = ("bits", "group_size", "sym")
_OF_THE_MODEL = ("quant_method", "packing_format", "extra_config")
_DENSE_BITS = (16, 32)


class AutoRound(Converted):
    marks = gptq.Gptq.marks

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.default = _scheme(settings, *_OF_THE_MODEL)
        key = "packing_format" if "packing_format" in settings else "backend"
        packing = str(settings.get(key, "auto_round")).lower()
        if any(other in packing for other in ("llm_compressor", "marlin", "mlx", "gguf", "fp8")):
            raise settings.refusal(key, "the packing of auto_gptq, gptqmodel or auto_awq")
        self.is_awq = "awq" in packing
        self.version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
        self.rules: Rules[Scheme] = Rules(settings, "extra_config")
        extra = settings.get("extra_config") or {}
        if not isinstance(extra, dict):
            raise settings.refusal("extra_config", "settings by layer")
        for name, changes in extra.items():
            rule = settings.inner(changes, f"extra_config[{name!r}]")
            rule |= self.default._asdict() | rule
            if rule["bits"] not in _DENSE_BITS:
                if set(name) & set("*+?^$[(|\\"):
                    self.rules.add_pattern(f".*?(?:{name})", _scheme(rule))
                else:
                    self.rules.add_name(name, _scheme(rule))

    def read(self, slot: Slot) -> Builder:
        scheme = next(self.rules.matching(slot.stored_name, slot.name), self.default)
        if self.is_awq:
            if scheme.bits != 4:
                raise slot.error("qweight", f"has {scheme.bits} bits; wanted 4 in AWQ's layout")
            return self.builder(slot, scheme, **awq.read_tensors(slot, scheme.group_size))
        config = scheme._asdict() | {"checkpoint_format": self.version, "provider": "auto-round"}
        tensors = gptq.read_tensors(slot, config)
        try:
            zeros, _ = read_zeros(tensors["qzeros"], Config.parse(config), slot.n)
        except ValueError as error:
            raise slot.error("qzeros", f"contradicts packing_format or sym: {error}") from error
        tensors["qzeros"] = encode_zeros(zeros, Zeros.AS_THEY_ARE, scheme.bits)
        return self.builder(slot, scheme, **tensors)


def _scheme(settings: Settings, *also_known: str) -> Scheme:
    settings.allow_only({*_OF_A_LAYER, *also_known, *provenance.harmless(settings)})
    sym = settings.choice("sym", (True, False), True)
    return Scheme(settings.choice("bits", BITS), settings.group_size(), sym)

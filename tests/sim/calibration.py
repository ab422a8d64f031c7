"""Kernels by other compilers and authors, which the simulator must execute exactly."""

import functools
import importlib
import warnings
from contextlib import contextmanager
from unittest import mock

from torch import bfloat16, half, int4, int8

from cute_lowbit import simulate
from cute_lowbit.sim.instructions import tcgen05_mma

# A builder, imported only when the case runs, and its arguments. Shapes are (M, N, K).
CASES = {
    "gluon-int8": ("triton_gemms.in_shapes", (128, 256, 512), int8, ("16x128b", 5), ("16x256b", 5)),
    "gluon-f16": ("triton_gemms.in_shapes", (128, 32, 64), half, ("16x128b", 2), ("16x256b", 1)),
    "gluon-bf16": ("triton_gemms.in_shapes", (128, 16, 128), bfloat16, ("16x128b", 0), ("16x256b", 0)),
    "gluon-16x64b": ("triton_gemms.in_shapes", (128, 16, 128), int8, ("16x64b", 0), ("16x128b", 0)),
    "gluon-cluster": ("triton_gemms.Exchange", 64),
    "triton-int8-a-in-tmem": ("triton_gemms.dot", (128, 32, 256), int8, 128, "negated"),
    "triton-f16-m64": ("triton_gemms.dot", (64, 32, 64), half, 32),
    "triton-f16-n-major": ("triton_gemms.dot", (128, 64, 32), half, 16, "n-major"),
    "triton-wgmma-int8": ("triton_gemms.dot", (64, 32, 256), int8, 128, "negated", "sm_90a"),
    "triton-wgmma-bf16": ("triton_gemms.dot", (64, 32, 64), bfloat16, 32, "n-major", "sm_90a"),
    "triton-mma-int8": ("triton_gemms.dot", (64, 32, 128), int8, 64, "plain", "sm_80"),
    "triton-mma-f16": ("triton_gemms.dot", (64, 32, 64), half, 32, "n-major", "sm_80"),
    "nvidia-int8-ragged": ("nvidia_gemms.Dense", (264, 136, 1328), int8, (128, 96), (2, 1)),
    "nvidia-int8-pair": ("nvidia_gemms.Dense", (264, 72, 256), int8, (256, 64), (2, 1), True),
    "nvidia-bf16-pair": ("nvidia_gemms.Dense", (264, 72, 128), bfloat16, (256, 64), (2, 1), True),
    "nvidia-f16-pair-m128": ("nvidia_gemms.Dense", (136, 72, 128), half, (128, 64), (2, 1), True),
    "nvidia-mixed-int8": ("nvidia_gemms.MixedInput", (128, 128, 128), int8),
    "nvidia-mixed-int4": ("nvidia_gemms.MixedInput", (128, 128, 256), int4),
    "nvidia-mixed-pair": ("nvidia_gemms.MixedInput", (256, 128, 128), int8, (2, 1)),
    "nvidia-mixed-two-pairs": ("nvidia_gemms.MixedInput", (512, 128, 256), int4, (4, 1)),
    "nvidia-nvfp4": ("scaled_gemms.Nvidia", (128, 128, 512), 16, (128, 64)),
    "nvidia-nvfp4-pair": ("scaled_gemms.Nvidia", (256, 384, 512), 16, (256, 192), (2, 1)),
    "nvidia-mxfp4-two-pairs": ("scaled_gemms.Nvidia", (512, 128, 512), 32, (256, 128), (4, 1)),
    "nvidia-mxfp4": ("scaled_gemms.Nvidia", (128, 128, 512), 32, (128, 128)),
    "nvidia-to-e2m1": ("scaled_gemms.Conversion", 4),
    "nvidia-to-e4m3": ("scaled_gemms.Conversion", 8),
    "triton-nvfp4": ("scaled_gemms.Triton", (128, 16, 256), 16),
    "triton-mxfp4": ("scaled_gemms.Triton", (128, 32, 256), 32),
    "gluon-nvfp4": ("scaled_gemms.Triton", (128, 64, 256), 16, "sm_100a", True),
    "gluon-mxfp4": ("scaled_gemms.Triton", (128, 64, 256), 32, "sm_100a", True),
    "triton-mma-nvfp4": ("scaled_gemms.Triton", (64, 32, 256), 16, "sm_120a"),
    "triton-mma-mxfp4": ("scaled_gemms.Triton", (64, 32, 256), 32, "sm_120a"),
    "gluon-f16-n8": ("triton_gemms.in_shapes", (128, 8, 256), half, ("16x128b", 0), ("16x256b", 0)),
    "nvidia-tgv": ("nvidia_gemms.LowLatency", (128, 8, 256)),
    "nvidia-wgmma": ("nvidia_gemms.Hopper", (264, 72, 80)),
    "cudnn-fences": ("cudnn_handover.Handover",),
}


@functools.cache
def case(name):
    builder, *arguments = CASES[name]
    module, _, attribute = builder.partition(".")
    with warnings.catch_warnings(record=True):  # Importing the DSL adds a filter of its own.
        warnings.simplefilter("ignore")  # They warn about their own use of their own libraries.
        kernel = getattr(importlib.import_module(f"tests.sim.{module}"), attribute)(*arguments)
        assert kernel.built
    return kernel


def run(name, schedule):
    """What the kernel gave, what it should have, and the simulation."""
    kernel = case(name)
    with simulate(kernel.target, schedule) as simulation:
        simulation.waived |= set(kernel.waived)
        return *kernel.run(simulation), simulation


@contextmanager
def recording_mma_forms():
    """Yields a set that gathers what the descriptors of the executed tcgen05 MMAs asked for, bar N."""
    forms, decode_shape, decode_operand = set(), tcgen05_mma.decode_shape, tcgen05_mma.shared_operand

    def note_shape(word, kind, group, a_in_tmem):
        shape = decode_shape(word, kind, group, a_in_tmem)
        source, asked = f"A in {'tensor' if a_in_tmem else 'shared'} memory", shape._replace(n=0)
        if shape.scale_type:
            # No kernel of another's has block scales, A in tensor memory and a pair all at once.
            forms.update([f"{kind}, {source}", f"{kind}, cta_group::{group}, {asked}"])
        else:
            forms.add(f"cta_group::{group}, {source}, {asked}")
        return shape

    def note_operand(block, descriptor, rows, kind, k_major):
        forms.add(f"{kind} in shared memory, swizzle code {descriptor >> 61}, {k_major=}")
        return decode_operand(block, descriptor, rows, kind, k_major)

    with mock.patch.multiple(tcgen05_mma, decode_shape=note_shape, shared_operand=note_operand):
        yield forms


def is_of_blackwell(opcode):
    return (
        opcode.startswith("tcgen05")
        or "block_scale" in opcode
        or opcode.endswith(("e2m1x2.f32", "e4m3x2.f32"))
    )


def tcgen05_opcodes(simulation):
    """Without the modifier that only spells out the default."""
    opcodes = filter(is_of_blackwell, simulation.instructions)
    return {opcode.removesuffix(".collector::a::discard") for opcode in opcodes}


@functools.cache
def late_run(name):
    """What the kernel gave under the late schedule, what it should have, and the forms that it executed."""
    with recording_mma_forms() as found:
        got, expected, simulation = run(name, "late")
    return got, expected, found | tcgen05_opcodes(simulation)


def calibrated_forms(names=CASES):
    return set().union(*(late_run(name)[2] for name in names))

"""A second opinion on a launch that the simulator has captured, from the static checker `sentryward`."""

import json
import re
import tempfile
from pathlib import Path

from cute_lowbit.sim import tensor_map

_POINTER_BYTES = 8
_TIMEOUT_SECONDS = 300


def reports(launch, decisions=()):
    """Yields sentryward's report for each way that the kernel's branches on data can go.

    It runs no data, so it has to be told the outcome of such a branch, which then holds for every thread.
    A report's "result" is "race_free" only if every schedule has been shown safe.
    """
    report = _verify(launch.ptx, describe(launch) | {"branch_decisions": decisions})
    if [note["code"] for note in report["diagnostics"]] != ["control_predicate_not_static"]:
        yield report
        return
    for taken in (False, True):
        yield from reports(launch, [*decisions, {"line": report["location"]["line"], "taken": taken}])


def assert_race_free(launch):
    for report in reports(launch):
        assert report["result"] == "race_free", report["diagnostics"]


def without_line(ptx, number):
    """A poll becomes an instant success."""
    lines = ptx.split("\n")
    poll = re.match(r"\s*mbarrier\.try_wait\S* (\w+),", lines[number])
    lines[number] = f"setp.eq.u32 {poll[1]}, 0, 0;" if poll else ""
    return "\n".join(lines)


def _verify(ptx, description):
    import sentryward

    with tempfile.TemporaryDirectory() as folder:
        ptx_file, input_file = Path(folder, "kernel.ptx"), Path(folder, "launch.json")
        ptx_file.write_text(ptx)
        input_file.write_text(json.dumps(description))
        return sentryward.verify(ptx_file, input=input_file, timeout_seconds=_TIMEOUT_SECONDS)


def describe(launch):
    objects = {tensor.data_ptr(): f"tensor{index}" for index, tensor in enumerate(launch.tensors)}
    declarations, arguments, maps = [], [], []
    for parameter, raw in enumerate(launch.parameters):
        value = int.from_bytes(raw, "little")
        if len(raw) == tensor_map.SIZE:
            decoded = tensor_map.decode(raw[: tensor_map.MEANINGFUL_BYTES])
            named = {"parameter": parameter, "object": objects[decoded.address]}
            declarations.append({**named, "type": "tensor_map"})
            maps.append({**named, **_tensor_map_fields(decoded)})
        elif len(raw) == _POINTER_BYTES and value in objects:
            declarations.append(
                {"parameter": parameter, "type": "pointer", "space": "global", "object": objects[value]}
            )
        else:
            arguments.append({"parameter": parameter, "type": f"u{8 * len(raw)}", "value": value})
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": launch.grid,
            "block_dim": launch.block,
            "cluster_dim": launch.cluster,
            "dynamic_shared_bytes": launch.shared_bytes,
        },
        "declarations": declarations,
        "arguments": arguments,
        "tma_descriptors": maps,
    }


def _tensor_map_fields(decoded):
    return {
        "element_type": decoded.element_type,
        "rank": len(decoded.shape),
        "base_byte_offset": 0,
        "global_shape": decoded.shape,
        "box_shape": decoded.box,
        "global_strides_bytes": decoded.strides,
        "element_strides": [1] * len(decoded.shape),
        "swizzle": "none" if decoded.swizzle == 16 else f"{decoded.swizzle}B",
        "interleave": "none",
        "oob_fill": "zero",
    }

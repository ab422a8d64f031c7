"""Calls compiled host code with a stand-in for CUDA, and reports the launches that it makes.

A script of its own, so that the stand-in never shares a process with the real CUDA runtime. It
answers one line of JSON with another. Host code reads no tensor data, so addresses are enough.
"""

import ctypes as c
import json
import os
import sys
from typing import Any

_NONE, _INT, _FLOAT = 0, 1, 3  # TVM-FFI's type indices
_CLUSTER_SHAPE = 4  # CUDA's launch attribute


class _Payload(c.Union):
    _fields_ = (("integer", c.c_int64), ("real", c.c_double))


class _Value(c.Structure):
    _fields_ = (("kind", c.c_int64), ("payload", _Payload))


class _Attribute(c.Structure):
    _fields_ = (("id", c.c_uint32), ("padding", c.c_uint32), ("value", c.c_uint32 * 16))


class _Config(c.Structure):
    _fields_ = (
        ("grid", c.c_uint32 * 3),
        ("block", c.c_uint32 * 3),
        ("shared_bytes", c.c_uint64),
        ("stream", c.c_void_p),
        ("attributes", c.POINTER(_Attribute)),
        ("attribute_count", c.c_uint32),
    )


def _to_value(argument: int | float | None) -> _Value:
    if argument is None:
        return _Value(_NONE)
    if isinstance(argument, int):
        return _Value(_INT, _Payload(integer=argument))
    return _Value(_FLOAT, _Payload(real=argument))


class _Host:
    def __init__(self, standin: str) -> None:
        self._standin = c.CDLL(standin, mode=c.RTLD_GLOBAL)
        self._parameter_sizes: dict[str, list[int]] = {}
        self._reply: dict[str, Any] = {}
        launch_type = c.CFUNCTYPE(None, c.POINTER(_Config), c.c_char_p, c.POINTER(c.c_void_p))
        self._callbacks = {
            "on_launch": launch_type(self._on_launch),
            "on_error": c.CFUNCTYPE(None, c.c_char_p, c.c_char_p)(self._on_error),
        }
        for name, callback in self._callbacks.items():
            c.c_void_p.in_dll(self._standin, name).value = c.cast(callback, c.c_void_p).value

    def _on_launch(self, pointer: Any, kernel: bytes, parameters: Any) -> None:
        config, name = pointer.contents, kernel.decode()
        attributes = {each.id: each.value for each in config.attributes[: config.attribute_count]}
        sizes = self._parameter_sizes.get(name, [])
        launch = {
            "kernel": name,
            "grid": config.grid[:],
            "block": config.block[:],
            "cluster": attributes.get(_CLUSTER_SHAPE, [1, 1, 1])[:3],
            "shared_bytes": config.shared_bytes,
            "parameters": [c.string_at(parameters[i], size).hex() for i, size in enumerate(sizes)],
        }
        self._reply["launches"].append(launch)

    def _on_error(self, kind: bytes, text: bytes) -> None:
        self._reply["kind"] = kind.decode()
        self._reply["text"] += text.decode(errors="replace")

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        self._reply = {"launches": [], "kind": "RuntimeError", "text": ""}
        self._parameter_sizes = request["parameter_sizes"]
        for name, value in request["device"].items():
            c.c_int.in_dll(self._standin, name).value = value
        try:
            function = c.CDLL(request["library"])[f"__tvm_ffi_{request['entry']}"]
        except (OSError, AttributeError) as error:
            return {**self._reply, "status": -1, "text": str(error)}
        values = [_to_value(argument) for argument in request["arguments"]]
        status = function(None, (_Value * len(values))(*values), len(values), c.byref(_Value()))
        c.CDLL(None).fflush(None)
        return {**self._reply, "status": status}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Host code prints some of its complaints.
    host = _Host(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(host.call(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()

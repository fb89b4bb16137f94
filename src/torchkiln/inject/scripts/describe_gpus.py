"""Print, as JSON, what NVIDIA's driver says of itself and its GPUs, or null when there is no driver."""

import ctypes
import json
from typing import Any

_STUB_LIBRARY = 34
_NO_DEVICE = 100
_CAPABILITY = (75, 76)


def _driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    text = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, len(text)):
        return None
    return text.value.decode()


def _describe() -> dict[str, Any] | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    status = cuda.cuInit(0)
    if status == _STUB_LIBRARY or cuda.cuDriverGetVersion(ctypes.byref(number)):
        return None
    answer: dict[str, Any] = {
        "cuda": f"{number.value // 1000}.{number.value % 1000 // 10}",
        "version": _driver_version(),
        "gpus": [],
        "problem": None,
    }
    if status not in (0, _NO_DEVICE):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        answer["problem"] = f"cuInit fails with {(name.value or b'error').decode()} ({status})"
    if status or cuda.cuDeviceGetCount(ctypes.byref(number)):
        return answer
    for ordinal in range(number.value):
        device, text = ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetName(text, len(text), device)
        parts = []
        for attribute in _CAPABILITY:
            cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
            parts.append(str(number.value))
        answer["gpus"].append({"name": text.value.decode(errors="replace"), "arch": ".".join(parts)})
    return answer


if __name__ == "__main__":
    print(json.dumps(_describe()))

"""Answer for `nvidia-smi`, `lscpu` and `uname` in a build, about the machine that it is for."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

from .config import Config


def nvidia_smi(config: Config, arguments: list[str]) -> str:
    name = "sm_" + config.gpu.replace(".", "")
    about_gpu = {"compute_cap": config.gpu, "name": name, "gpu_name": name}
    answers = {**about_gpu, "index": "0", "count": "1", "driver_version": config.cuda.driver}
    text = " ".join(arguments).replace("--query-gpu ", "--query-gpu=")
    fields = text.partition("--query-gpu=")[2].partition(" -")[0].replace(",", " ").split()
    if not fields and arguments not in ([], ["-L"], ["--list-gpus"]):
        sys.exit(f"nvidia-smi: error: a build sees no real GPU, so `{text}` has no answer")
    unknown = [field for field in fields if field not in answers]
    if unknown:
        sys.exit(f"nvidia-smi: error: a build sees no real GPU, so `{unknown[0]}` has no answer")
    if not fields or about_gpu.keys() & set(fields):
        (config.layout.asked / "gpu").touch()
    if not fields:
        versions = f"Driver Version: {config.cuda.driver}  CUDA Version: {config.cuda.version}\n"
        return ("" if arguments else versions) + f"GPU 0: {name}"
    values = ", ".join(answers[field] for field in fields)
    return values if "noheader" in text else f"{', '.join(fields)}\n{values}"


def lscpu(config: Config, arguments: list[str]) -> str:
    (config.layout.asked / "cpu").touch()
    cores = os.cpu_count()
    return (
        f"Architecture: {config.cpu.machine}\nCPU(s): {cores}\n"
        f"Thread(s) per core: 1\nCore(s) per socket: {cores}\n"
        f"Socket(s): 1\nVendor ID: {config.cpu.vendor}\nModel name: {config.cpu.baseline}\n"
        f"Flags: {' '.join(config.cpu.features)}"
    )


def uname(config: Config, arguments: list[str]) -> str:
    host = subprocess.check_output([str(shutil.which("uname", path=os.defpath)), *arguments], text=True)
    return host.strip().replace(os.uname().machine, config.cpu.machine)


PROGRAMS = {"nvidia-smi": nvidia_smi, "lscpu": lscpu, "uname": uname}

"""Decide where each artifact can run on this machine: installed, or as kernels under a host build."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import zipfile
from dataclasses import dataclass
from typing import Any

from . import machine, sites
from .plan import Failure, Plan, Skip, Subject
from .sites import Site, Workshop

HIDE_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Place:
    site: Site
    variables: dict[str, str]


class Placer:
    """Makes each environment once, however many tests, rounds and threads want it."""

    def __init__(self, plan: Plan, shop: Workshop) -> None:
        self.plan = plan
        self.shop = shop
        self._made: dict[str, Site | Exception] = {}
        self._locks = {subject.file: threading.Lock() for subject in plan.subjects}
        self._host_lock = threading.Lock()
        self._host = Site(shop, sys.executable, dict(os.environ))

    def host(self) -> Site:
        with self._host_lock:
            if not self._host.facts:
                self._host.probe(self.shop.logs / "host.log", [])
        return self._host

    def misfit(self, subject: Subject) -> str | None:
        """Why it cannot be installed here."""
        if subject.interpreter:
            return None
        if not subject.requirement:
            return "it is a conda package"
        facts = self.host().facts
        if facts["torch"].split(".")[:2] != subject.torch.split("."):
            return f"it is for torch {subject.torch}, and this host has torch {facts['torch']}"
        if facts["python"] not in subject.pythons:
            return f"it is for Python {', '.join(subject.pythons)}, and this host has {facts['python']}"
        if subject.cxx11_abi not in (None, facts["cxx11_abi"]):
            return f"its C++ ABI is not that of this host's torch {facts['torch']}"
        same_cuda = subject.variant[2:-1] == (facts["cuda"] or "").partition(".")[0]
        if not (same_cuda or subject.variant == "cpu" or self.plan.suites[subject.recipe].any_cuda):
            return f"it is for {subject.variant}, and this host has torch {facts['torch']}"
        return None

    def installed(self, subject: Subject) -> Site:
        with self._locks[subject.file]:
            if subject.file not in self._made:
                try:
                    self._made[subject.file] = self._install(subject)
                except (Failure, Skip) as error:
                    self._made[subject.file] = error
        made = self._made[subject.file]
        if isinstance(made, Exception):
            raise made
        return made

    def hosts(self, subject: Subject) -> list[Subject]:
        return [other for other in self.plan.subjects if other.is_host and other.recipe == subject.recipe]

    def hosted(self, subject: Subject, obstacle: str) -> Place:
        """The recipe's build for a torch that can use the GPU, since `obstacle` rules out its own."""
        hosts = self.hosts(subject) if subject.interpreter else self._fitting(subject)
        if not hosts:
            raise Skip(obstacle)
        try:
            site = self.installed(hosts[0])
        except Failure as error:
            raise Skip(f"its host, {hosts[0].file}, does not work: {error}") from None
        remaining = gpu_obstacle(subject, site.facts)
        if remaining:
            raise Skip(remaining)
        return self.unpacked(subject, site)

    def unpacked(self, subject: Subject, site: Site) -> Place:
        self._check_bytes(subject)
        folder = self.shop.scratch()
        with zipfile.ZipFile(str(self.shop.bundle / subject.carried)) as archive:
            archive.extractall(str(folder))
        return Place(site, {"TORCHKILN_ARTIFACT": str(folder)})

    def _fitting(self, subject: Subject) -> list[Subject]:
        facts = self.host().facts
        if "no_gpu" in facts:
            raise Skip(facts["no_gpu"])
        variant = "cu" + facts["cuda"].replace(".", "")
        fitting = [other for other in self.hosts(subject) if not self.misfit(other)]
        if not fitting:
            raise Skip(
                f"the bundle has no build of {subject.recipe} for this host's torch {facts['torch']} and "
                f"Python {facts['python']} to run its kernels; build one with --variant {variant} "
                f"--torch {'.'.join(facts['torch'].split('.')[:2])} --python {facts['python']}"
            )
        return sorted(fitting, key=lambda other: other.variant != variant)

    def _install(self, subject: Subject) -> Site:
        self._check_bytes(subject)
        if subject.interpreter:
            site, requires = Site(self.shop, subject.interpreter, subject.variables), []
        else:
            site = sites.new_site(self.host())
            requires = self.plan.suites[subject.recipe].requires + subject.requires
        sites.install(site, subject, requires)
        return site

    def _check_bytes(self, subject: Subject) -> None:
        digest = hashlib.sha256()
        try:
            with (self.shop.bundle / subject.carried).open("rb") as file:
                for chunk in iter(lambda: file.read(1 << 20), b""):
                    digest.update(chunk)
        except OSError:
            raise Skip(f"the bundle lacks {subject.carried}; copy it again") from None
        if digest.hexdigest() != subject.carried_sha256:
            raise Skip(f"{subject.carried} has changed since the bundle was made; copy it again")


def gpu_obstacle(subject: Subject, facts: dict[str, Any]) -> str | None:
    """Why its kernels cannot run under the torch that `facts` describes."""
    if subject.variant == "cpu":
        return "it is a cpu build"
    if "no_gpu" in facts:
        return str(facts["no_gpu"])
    if subject.device_code and not machine.image(subject.device_code, facts["capability"]):
        return f"it holds no code for the {facts['gpu']}, only {', '.join(subject.device_code)}"
    return None

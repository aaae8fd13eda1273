"""Measures, identifies and moves a model's weights."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import accelerate
import torch

from denoised_server.engine.interface import Offload

Pipeline = Any

_SAMPLES_PER_TENSOR = 1024
_LIBRARIES = ("torch", "diffusers", "transformers", "peft")


def raw_bytes(tensor: torch.Tensor) -> bytes:
    """Through uint8, because NumPy has no bfloat16."""
    flat = tensor.detach().flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


class Weights:
    def __init__(
        self, pipeline: Pipeline, controlnets: Mapping[str, torch.nn.Module], offload: Offload
    ) -> None:
        self._pipeline = pipeline
        self._controlnets = list(controlnets.values())
        self._offload = offload
        parts = {**pipeline.components, **{f"control {n}": c for n, c in controlnets.items()}}
        self._parts = {n: p for n, p in sorted(parts.items()) if isinstance(p, torch.nn.Module)}

    @property
    def modules(self) -> list[torch.nn.Module]:
        return list(self._parts.values())

    @property
    def host_bytes(self) -> int:
        return _size(self.modules)

    @property
    def device_bytes(self) -> int:
        if self._offload == "none":
            return self.host_bytes
        resident = [
            p for n, p in self._parts.items() if n in self._pipeline._exclude_from_cpu_offload
        ]
        if self._offload == "model":
            largest = max(_size([part]) for part in self.modules)
            return largest + _size(resident + self._controlnets)
        layers = (layer for part in self.modules for layer in part.modules())
        largest = max(sum(p.nbytes for p in layer.parameters(recurse=False)) for layer in layers)
        return largest + _size(resident)

    def detach_from_files(self) -> None:
        """Loaders map the files, so a file that is overwritten would change a running model."""
        for part in sorted(self.modules, key=lambda part: -_size([part])):
            for tensor in _tensors([part]):
                tensor.data = tensor.data.clone()

    def fingerprint(self, *settings: object) -> bytes:
        """Samples every tensor, since hashing them whole would take as long as loading them."""
        configs: list[Any] = [
            self._pipeline.scheduler,
            *(p for p in self.modules if hasattr(p, "save_config")),
        ]
        public = [{k: v for k, v in c.config.items() if not k.startswith("_")} for c in configs]
        described = [settings, public, [version(library) for library in _LIBRARIES]]
        digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
        for tensor in _tensors(self.modules):
            stride = tensor.numel() // _SAMPLES_PER_TENSOR | 1
            digest.update(raw_bytes(tensor.flatten()[::stride]))
        return digest.digest()

    def place(self, device: torch.device) -> None:
        if self._offload == "sequential":
            self._pipeline.enable_sequential_cpu_offload(device=device)
            for controlnet in self._controlnets:
                accelerate.cpu_offload(controlnet, device)
            return
        if self._offload == "model":
            self._pipeline.enable_model_cpu_offload(device=device)
        for part in self._controlnets if self._offload == "model" else self.modules:
            part.to(device)

    def evict(self) -> None:
        self._pipeline.remove_all_hooks()
        for controlnet in self._controlnets:
            accelerate.hooks.remove_hook_from_module(controlnet, recurse=True)
        for part in self.modules:
            part.to("cpu")


def _tensors(modules: Iterable[torch.nn.Module]) -> Iterator[torch.Tensor]:
    for module in modules:
        yield from itertools.chain(module.parameters(), module.buffers())


def _size(modules: Iterable[torch.nn.Module]) -> int:
    return sum(tensor.nbytes for tensor in _tensors(modules))

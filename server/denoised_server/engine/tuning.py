"""What the `tuned` speed adds: changes that alter nothing but rounding."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import diffusers
import torch
from diffusers.models.attention_processor import Attention

from denoised_server.engine.loras import Loras

Embeddings = tuple[torch.Tensor | None, ...]

_MOST_PROMPTS = 256


def use_channels_last(modules: Iterable[Any]) -> None:
    convolutional = (
        diffusers.UNet2DConditionModel,
        diffusers.ControlNetModel,
        diffusers.AutoencoderKL,
        diffusers.AutoencoderTiny,
    )
    for module in modules:
        if isinstance(module, convolutional):
            module.to(memory_format=torch.channels_last)


def fuse_projections(unet: Any) -> None:
    """For UNets only: SD3's fused attention leaves out the norms of queries and keys."""
    if {type(p).__name__ for p in unet.attn_processors.values()} != {"AttnProcessor2_0"}:
        return
    unet.fuse_qkv_projections()
    # diffusers keeps the separate weights too, which nothing reads any more.
    for attention in list(unet.modules()):
        if hasattr(attention, "to_qkv"):
            attention.to_q = attention.to_k = attention.to_v = None
        elif hasattr(attention, "to_kv"):
            attention.to_k = attention.to_v = None


def skip_argument_checks(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        for layer in module.modules():
            if type(layer) is Attention:
                layer.__class__ = _Attention


class _Attention(Attention):  # type: ignore[misc]
    """The stock layer inspects its processor's signature on every call, to filter `extras`."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        **extras: object,
    ) -> Any:
        if extras:
            return super().forward(hidden_states, encoder_hidden_states, attention_mask, **extras)
        return self.processor(
            self,
            hidden_states,
            encoder_hidden_states=encoder_hidden_states,
            attention_mask=attention_mask,
        )


def decodes_in_batches(vae: Any) -> bool:
    """Not one that draws noise, or that a pipeline upcasts for the length of its own decode."""
    plain = type(vae) in (diffusers.AutoencoderKL, diffusers.AutoencoderTiny)
    return plain and not (vae.dtype == torch.float16 and vae.config.force_upcast)


class PromptCache:
    """The most recently used prompt embeddings of one model, on its device."""

    def __init__(self, loras: Loras, max_bytes: int = 64 << 20) -> None:
        self._loras = loras
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[bytes, Embeddings] = OrderedDict()

    def wrap(self, encode_prompt: Callable[..., Embeddings]) -> Callable[..., Embeddings]:
        @functools.wraps(encode_prompt)
        def cached(*args: object, **kwargs: object) -> Embeddings:
            # A digest, so that a deleted job's prompt does not linger here.
            request = (encode_prompt.__qualname__, self._loras.active, args, kwargs)
            key = hashlib.sha256(repr(request).encode()).digest()
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            embeddings = self._entries[key] = encode_prompt(*args, **kwargs)
            self._bytes += _size(embeddings)
            while self._bytes > self._max_bytes or len(self._entries) > _MOST_PROMPTS:
                self._bytes -= _size(self._entries.popitem(last=False)[1])
            return embeddings

        return cached

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0


def _size(embeddings: Embeddings) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in embeddings if tensor is not None)

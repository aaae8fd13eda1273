import torch

from denoised_server.engine.loras import Loras
from denoised_server.engine.tuning import PromptCache
from tests.server.engine.harness import model_of, run, task


def fused(engine, key):
    return any(hasattr(m, "to_qkv") for m in model_of(engine, key).pipeline.unet.modules())


def test_projections_are_fused_only_when_tuned_and_without_loras(zoo):
    assert fused(zoo.engine("sd", "tuned"), "sd")
    assert not fused(zoo.engine("sd", "exact"), "sd")
    assert not fused(zoo.engine("sd+", "tuned"), "sd+")


def test_fusing_takes_no_more_memory(zoo):
    assert model_of(zoo.engine("sd", "tuned"), "sd").info.size_bytes == zoo.info("sd").size_bytes


def test_a_repeated_prompt_is_encoded_once(zoo, before):
    engine, encoded = zoo.engine("sd", "tuned"), []
    before(model_of(engine, "sd").pipeline.text_encoder, encoded.append)
    run(engine, *(task(name, "sd", prompt="said twice", steps=1, guidance=1.0) for name in "ab"))
    assert len(encoded) == 1


def test_the_prompt_cache_drops_the_least_recently_used_beyond_its_size():
    encoded = []

    def encode(prompt):
        encoded.append(prompt)
        return (torch.zeros(10), None)

    cached = PromptCache(Loras(None, {}), max_bytes=80).wrap(encode)
    for prompt in "abacab":
        cached(prompt)
    assert encoded == list("abcb")

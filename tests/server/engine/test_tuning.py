import copy

import pytest
import torch
from diffusers.models.activations import GEGLU

from denoised_server.engine import cpu_kernels
from denoised_server.engine.interface import EngineOptions, Failed, Stage, Worked
from denoised_server.engine.loras import Loras
from denoised_server.engine.tuning import PromptCache
from tests.server.engine.harness import difference, finish, model_of, run, start, task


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


@pytest.mark.parametrize(
    ("layer", "shape", "is_replaced"),
    [
        (torch.nn.Linear(96, 128), (2, 100, 96), True),
        (torch.nn.Linear(256, 512, bias=False), (20, 256), True),
        (GEGLU(64, 96), (2, 100, 64), True),
        (torch.nn.Conv2d(96, 96, 3, padding=1), (2, 96, 4, 7), True),
        (torch.nn.Conv2d(96, 96, 3, stride=2, padding=1), (1, 96, 9, 6), True),
        (torch.nn.Conv2d(96, 256, (1, 3), (1, 2), (0, 1), bias=False), (3, 96, 5, 8), True),
        (torch.nn.Conv2d(256, 256, 1), (2, 256, 20, 12), True),
        (torch.nn.Conv2d(96, 96, 3, padding=1), (2, 96, 12, 12), False),
        (torch.nn.Conv2d(96, 96, 3, padding=1, padding_mode="circular"), (2, 96, 4, 4), False),
        (torch.nn.Conv2d(96, 96, 3, padding=2, dilation=2), (2, 96, 4, 4), False),
    ],
)
def test_cpu_kernels_compute_what_the_stock_layers_do(layer, shape, is_replaced, monkeypatch):
    products, multiply = [], cpu_kernels._multiply
    monkeypatch.setattr(cpu_kernels, "_multiply", lambda *a: products.append(a) or multiply(*a))
    fast, inputs = copy.deepcopy(layer), torch.randn(shape)
    cpu_kernels.use_cpu_kernels([fast])
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), layer(inputs))
    assert bool(products) == (is_replaced and torch.backends.mkl.is_available())


def test_cpu_kernels_compile_once_for_every_batch_size(tmp_path, monkeypatch):
    """Through Inductor. One product needs no C++, and so takes seconds."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer = torch.nn.Linear(256, 512)
    expected = copy.deepcopy(layer)
    cpu_kernels.use_cpu_kernels([layer])
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    with torch.inference_mode():
        few, many = torch.randn(2, 256), torch.randn(64, 256)
        torch._dynamo.mark_dynamic(
            few, 0, min=2, max=64
        )  # fails if the code needs a narrower range
        for inputs in (few, many):
            torch.testing.assert_close(compiled(inputs), expected(inputs))


def test_a_tuned_model_that_is_offloaded_layer_by_layer_draws_the_same(zoo, floats):
    job = task("a", "sd", steps=1, image_count=12)  # enough rows for the CPU kernels to apply
    run(zoo.new_engine("sd", EngineOptions("cpu", "tuned"), offload="sequential"), job)
    assert difference(floats["a"], zoo.stock("sd")(job)) < 1e-4


def decodes(result):
    return ["".join(worked.rows) for worked in result.work(Stage.DECODE)]


def test_small_images_that_are_ready_together_share_a_decode(zoo, before, monkeypatch):
    monkeypatch.setattr("denoised_server.engine.decoding._MAX_PIXELS", 3 * 32 * 32)
    engine, rows = zoo.engine("sd", "tuned"), []
    before(model_of(engine, "sd").pipeline.vae.decoder, lambda latents: rows.append(len(latents)))
    changes = {"a": {"image_count": 2}, "b": {"width": 40}, "c": {}, "d": {}}
    result = run(engine, *(task(name, "sd", steps=1, **changes[name]) for name in changes))
    assert (decodes(result), rows) == (["ac", "b", "d"], [3, 1, 1])


def test_nan_in_a_shared_decode_fails_only_its_own_job(zoo, floats):
    mate = task("b", "sd")
    result = run(zoo.engine("sd", "tuned"), task("a", "sd", guidance=1e39), mate)
    assert decodes(result) == ["ab"]
    assert [(failed.job, failed.reason) for failed in result.of(Failed)] == [
        ("a", "INVALID_OUTPUT")
    ]
    assert difference(floats["b"], zoo.stock("sd")(mate)) < 1e-4


def test_jobs_decode_alone_when_they_do_not_fit_together(zoo, before, floats):
    def room_for_one(latents):
        if len(latents) > 1:
            raise torch.OutOfMemoryError

    engine, jobs = zoo.engine("sd", "tuned"), [task("a", "sd"), task("b", "sd", seed=1)]
    before(model_of(engine, "sd").pipeline.vae.decoder, room_for_one)
    run(engine, *jobs)
    for job in jobs:
        assert difference(floats[job.id], zoo.stock("sd")(job)) < 1e-4


def test_a_vae_that_its_pipeline_upcasts_decodes_one_job_at_a_time(zoo):
    engine = zoo.new_engine("sdxl", EngineOptions("cpu", "tuned"), dtype="float16")
    result = run(engine, *(task(name, "sdxl", steps=1, width=16, height=16) for name in "ab"))
    assert decodes(result) == ["a", "b"]
    assert not result.of(Failed)


def test_a_burst_of_new_jobs_stalls_one_that_is_under_way_for_four_encodes(zoo):
    engine = zoo.engine("sd", "tuned")
    start(engine, task("a", "sd", steps=4), passes=1)
    for name in "bcdefghijk":
        engine.add(task(name, "sd", steps=3))
    stages = "".join(worked.stage.name[0] for worked in finish(engine, *"abcdefghijk").of(Worked))
    assert stages.startswith("EEEEPEEEEPEEP")

"""The architecture, and how it is saved."""

import json
import tempfile
from pathlib import Path

from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from .captions import WORDS
from .scenes import SIDE

FOLDER = Path(__file__).parents[2] / "server" / "denoised_server" / "engine" / "demo"
LATENT_SCALE = 4
TEXT_WIDTH = 32
_MAX_TOKENS = 16
_WORD_END = "</w>"


def build_pipeline() -> StableDiffusionPipeline:
    tokenizer = _build_tokenizer()
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=_MAX_TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = AutoencoderKL(
        sample_size=SIDE,
        block_out_channels=(8, 16, 16),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        layers_per_block=1,
        norm_num_groups=1,
        mid_block_add_attention=False,
        scaling_factor=1.0,
        force_upcast=False,
    )
    unet = UNet2DConditionModel(
        sample_size=SIDE // LATENT_SCALE,
        block_out_channels=(16, 32, 48),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,  # despite its name, the number of heads
    )
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=_build_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def save_pipeline(pipeline: StableDiffusionPipeline, folder: Path) -> None:
    """Replaces each file atomically, so that a server that is starting never reads half of one."""
    for part in (pipeline.vae, pipeline.unet):
        for tensor in part.parameters():
            tensor.data = tensor.data.contiguous()  # the only layout that can be saved
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        pipeline.save_pretrained(staging)
        for staged in [path for path in Path(staging).rglob("*") if path.is_file()]:
            target = folder / staged.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            staged.chmod(0o644)  # safetensors writes files that only their owner can read
            staged.replace(target)


def _build_scheduler() -> EulerDiscreteScheduler:
    # Stable Diffusion's betas leave the background's colour readable at the last timestep, and
    # cosine betas end so steeply that Karras sigmas repeat timesteps. Linear ones do neither.
    scheduler = EulerDiscreteScheduler(
        beta_schedule="linear",
        beta_start=0.0001,
        beta_end=0.02,
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        steps_offset=1,
    )
    scheduler.register_to_config(clip_sample=False)  # for a DDIM made from this config
    return scheduler


def _build_tokenizer() -> CLIPTokenizer:
    """Each word of the captions is one token. Any other text falls back to its bytes."""
    alphabet = sorted(ByteLevel.alphabet())
    learner = CLIPTokenizer().backend_tokenizer
    trainer = BpeTrainer(end_of_word_suffix=_WORD_END, show_progress=False)
    learner.train_from_iterator(WORDS, trainer)
    merges = [(left, right) for left, right in json.loads(learner.to_str())["model"]["merges"]]
    tokens = [
        *alphabet,
        *(byte + _WORD_END for byte in alphabet),
        *dict.fromkeys(left + right for left, right in merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    vocab = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=_MAX_TOKENS)

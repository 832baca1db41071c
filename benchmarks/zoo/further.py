"""Further published architectures, checked against PyTorch but not timed. They have one, tiny, size."""

from dataclasses import replace

import diffusers
import torch
import transformers as hf
from torch import nn

from benchmarks.zoo.architecture import Architecture, Input, images, padding_mask, tokens
from benchmarks.zoo.families import decoder_settings, encoder_sizes, seq2seq_sizes, text_model, text_sizes

ENCODER = encoder_sizes(tiny=True)
TEXT = text_sizes(tiny=True)
DECODER = ENCODER | decoder_settings(tiny=True)
EAGER = {"attn_implementation": "eager"}
TIMESTEP = Input(("batch",), lambda shape: torch.randint(0, 20, shape))


def any_size_images(module: nn.Module, side: int, step: int, name: str = "pixel_values") -> Architecture:
    inputs = {name: Input(("batch", 3, "height", "width"))}
    return Architecture(module, inputs, {"height": side, "width": side + step}, dim_step=step)


def unfolded(architecture: Architecture) -> Architecture:
    return replace(architecture, fold=False)


def small_backbone(*stages: str) -> hf.ResNetConfig:
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], out_features=list(stages))


def whisper() -> Architecture:
    config = hf.WhisperConfig(
        **seq2seq_sizes(24, 4, 6),
        **decoder_settings(tiny=True),
        num_mel_bins=10,
        max_source_positions=15,
        max_target_positions=24,
        decoder_start_token_id=1,
    )
    inputs = {
        "input_features": Input(("batch", 10, 30)),
        "decoder_input_ids": tokens(config.vocab_size),
        "decoder_attention_mask": padding_mask(),
    }
    return Architecture(hf.WhisperForConditionalGeneration(config), inputs, {"length": 7})


def detr() -> Architecture:
    config = hf.DetrConfig(**seq2seq_sizes(16, 2, 2), backbone_config=small_backbone("stage3"), num_queries=5)
    return unfolded(any_size_images(hf.DetrForObjectDetection(config), 48, 16))


def deformable_detr() -> Architecture:
    config = hf.DeformableDetrConfig(
        **seq2seq_sizes(64, 2, 2),
        backbone_config=small_backbone("stage2", "stage3"),
        num_feature_levels=2,
        num_queries=5,
        disable_custom_kernels=True,
    )
    return unfolded(Architecture(hf.DeformableDetrForObjectDetection(config), images(48)))


def diffusion_unet() -> Architecture:
    module = diffusers.UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    latent = any_size_images(module, 8, 2, "sample")
    inputs = latent.inputs | {"timestep": TIMESTEP, "encoder_hidden_states": Input(("batch", "length", 12))}
    return replace(latent, inputs=inputs, dims=latent.dims | {"length": 6})


def diffusion_transformer() -> Architecture:
    module = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=8, num_embeds_ada_norm=20
    )
    inputs = {"hidden_states": Input(("batch", 4, 8, 8)), "timestep": TIMESTEP, "class_labels": TIMESTEP}
    return Architecture(module, inputs)


def autoencoder() -> Architecture:
    module = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
    )
    return any_size_images(module, 8, 2, "sample")


def mixtral() -> Architecture:
    config = hf.MixtralConfig(
        **DECODER, num_key_value_heads=1, num_local_experts=4, experts_implementation="batched_mm"
    )
    # The experts' weights are stacked, so they are drawn small, and the router would have little to decide.
    return replace(text_model(hf.MixtralForCausalLM(config), tiny=True), gain=2.0)


def gemma2() -> Architecture:
    config = hf.Gemma2Config(**DECODER, **EAGER, num_key_value_heads=1, head_dim=8, sliding_window=4)
    return unfolded(text_model(hf.Gemma2ForCausalLM(config), tiny=True))


def qwen3() -> Architecture:
    config = hf.Qwen3Config(**DECODER, num_key_value_heads=1, head_dim=8)
    return text_model(hf.Qwen3ForCausalLM(config), tiny=True)


def bloom() -> Architecture:
    config = hf.BloomConfig(hidden_size=16, n_layer=2, n_head=2, **decoder_settings(tiny=True))
    return text_model(hf.BloomForCausalLM(config), tiny=True)


def deberta() -> Architecture:
    config = hf.DebertaV2Config(
        **ENCODER, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8
    )
    return unfolded(text_model(hf.DebertaV2Model(config), tiny=True))


def mamba() -> Architecture:
    """Its scan is a Python loop, which exporters unroll, so only the batch is dynamic."""
    config = hf.MambaConfig(hidden_size=16, num_hidden_layers=2, state_size=4, vocab_size=24, use_cache=False)
    return unfolded(Architecture(hf.MambaModel(config), {"input_ids": replace(tokens(24), shape=("batch", 5))}))


def clip() -> Architecture:
    config = hf.CLIPConfig(
        text_config=ENCODER | TEXT | {"eos_token_id": 2, "bos_token_id": 1},
        vision_config=ENCODER | {"image_size": 12, "patch_size": 4},
        projection_dim=8,
    )
    inputs = {"input_ids": tokens(24), "attention_mask": padding_mask(), **images(12)}
    return unfolded(Architecture(hf.CLIPModel(config), inputs, {"length": 7}))


def speech_model(module_type: type[nn.Module], config_type: type[hf.PreTrainedConfig]) -> Architecture:
    front_end = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    config = config_type(**ENCODER, **front_end, num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2)
    inputs = {"input_values": Input(("batch", "samples"))}
    return unfolded(Architecture(module_type(config), inputs, {"samples": 130}, dim_step=13))


def wav2vec2() -> Architecture:
    return speech_model(hf.Wav2Vec2Model, hf.Wav2Vec2Config)


def conformer() -> Architecture:
    return speech_model(hf.Wav2Vec2ConformerModel, hf.Wav2Vec2ConformerConfig)


def segformer() -> Architecture:
    config = hf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    )
    return any_size_images(hf.SegformerForSemanticSegmentation(config), 32, 8)


def upernet() -> Architecture:
    config = hf.UperNetConfig(
        backbone_config=small_backbone("stage1", "stage2", "stage3"),
        hidden_size=8,
        pool_scales=[1, 2],
        use_auxiliary_head=False,
    )
    return Architecture(hf.UperNetForSemanticSegmentation(config), images(64))


def efficientnet() -> Architecture:
    config = hf.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.3, hidden_dim=128, num_labels=10)
    return any_size_images(hf.EfficientNetForImageClassification(config), 96, 32)


def mobilenetv2() -> Architecture:
    """Its output is a ReLU6 of a BatchNorm that the runtime fuses in the forward graph only."""
    config = hf.MobileNetV2Config(depth_multiplier=0.25, finegrained_output=False)
    return unfolded(Architecture(hf.MobileNetV2Model(config), images(64)))


def mobilevit() -> Architecture:
    config = hf.MobileViTConfig(
        hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8, 8, 8, 8, 8, 8, 16], num_attention_heads=2, num_labels=10
    )
    return Architecture(hf.MobileViTForImageClassification(config), images(64))


def videomae() -> Architecture:
    config = hf.VideoMAEConfig(**ENCODER, image_size=8, patch_size=4, num_frames=4, num_labels=10)
    inputs = {"pixel_values": Input(("batch", 4, 3, 8, 8))}
    return Architecture(hf.VideoMAEForVideoClassification(config), inputs)


BUILDERS = {
    build.__name__: build
    for build in (
        *(whisper, detr, diffusion_unet, mixtral, gemma2, deberta, mamba, clip, wav2vec2, segformer),
        *(efficientnet, autoencoder, deformable_detr, diffusion_transformer, qwen3, bloom, conformer),
        *(upernet, mobilenetv2, mobilevit, videomae),
    )
}

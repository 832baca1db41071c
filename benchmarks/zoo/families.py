"""The architectures that are timed. `bench` has the published depth at a moderate width."""

from dataclasses import replace

import transformers as hf
from torch import Tensor, nn

from benchmarks.zoo.architecture import Architecture, images, padding_mask, tokens


def encoder_sizes(tiny: bool) -> dict[str, int]:
    width, layers, heads = (16, 2, 2) if tiny else (256, 12, 4)
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": width * (2 if tiny else 4),
    }


def text_sizes(tiny: bool) -> dict[str, int]:
    return {"vocab_size": 24 if tiny else 4096, "max_position_embeddings": 24 if tiny else 128}


def decoder_settings(tiny: bool) -> dict[str, int | None]:
    special_tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return {**text_sizes(tiny), **special_tokens, "use_cache": False, "tie_word_embeddings": False}


def text_model(module: nn.Module, tiny: bool) -> Architecture:
    inputs = {"input_ids": tokens(module.config.vocab_size), "attention_mask": padding_mask()}
    return Architecture(module, inputs, {"length": 7 if tiny else 64})


def translation_model(module: nn.Module, tiny: bool) -> Architecture:
    source = text_model(module, tiny)
    inputs = {**source.inputs, "decoder_input_ids": tokens(module.config.vocab_size, "target_length")}
    return Architecture(module, inputs, {**source.dims, "target_length": 5 if tiny else 48})


def bert(tiny: bool) -> Architecture:
    config = hf.BertConfig(**encoder_sizes(tiny), **text_sizes(tiny))
    return text_model(hf.BertModel(config, add_pooling_layer=False), tiny)


def gpt2(tiny: bool) -> Architecture:
    sizes = encoder_sizes(tiny)
    config = hf.GPT2Config(n_inner=sizes.pop("intermediate_size"), **sizes, **decoder_settings(tiny))
    return text_model(hf.GPT2LMHeadModel(config), tiny)


def llama(tiny: bool) -> Architecture:
    sizes = encoder_sizes(tiny) | {"intermediate_size": 24 if tiny else 688}
    config = hf.LlamaConfig(**sizes, **decoder_settings(tiny), num_key_value_heads=1 if tiny else 2)
    return text_model(hf.LlamaForCausalLM(config), tiny)


def t5(tiny: bool) -> Architecture:
    width, layers, heads = (8, 2, 2) if tiny else (256, 6, 4)
    config = hf.T5Config(
        vocab_size=text_sizes(tiny)["vocab_size"],
        d_model=width,
        d_kv=width // heads,
        d_ff=4 * width,
        num_layers=layers,
        num_heads=heads,
        use_cache=False,
        attn_implementation="eager",
    )
    # T5 does not scale its attention scores, so weights of the usual size would saturate the softmax.
    return replace(translation_model(hf.T5Model(config), tiny), gain=0.5)


def vit(tiny: bool) -> Architecture:
    side, patch = (12, 4) if tiny else (128, 16)
    config = hf.ViTConfig(**encoder_sizes(tiny), image_size=side, patch_size=patch, num_labels=10)
    return Architecture(hf.ViTForImageClassification(config), images(side))


def resnet(tiny: bool) -> Architecture:
    """ResNet-18."""
    widths, depths = ([4, 6, 8], [1, 2, 1]) if tiny else ([64, 128, 256, 512], [2, 2, 2, 2])
    config = hf.ResNetConfig(
        embedding_size=widths[0], hidden_sizes=widths, depths=depths, layer_type="basic", num_labels=10
    )
    return Architecture(hf.ResNetForImageClassification(config), images(32 if tiny else 112))


def convnext(tiny: bool) -> Architecture:
    widths, depths = ([6, 12], [1, 2]) if tiny else ([48, 96, 192, 384], [3, 3, 9, 3])
    config = hf.ConvNextConfig(hidden_sizes=widths, depths=depths, num_stages=len(widths), num_labels=10)
    return Architecture(hf.ConvNextForImageClassification(config), images(24 if tiny else 128))


def conv_norm(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, kernel: int, inner: int, outputs: int, gated: bool, hard: bool, stride: int
    ) -> None:
        super().__init__()
        activation = nn.Hardswish() if hard else nn.ReLU()
        expand = [conv_norm(inputs, inner), activation] if inner != inputs else []
        self.filter = nn.Sequential(*expand, conv_norm(inner, inner, kernel, stride, inner), activation)
        self.gate = None
        if gated:
            squeeze, excite = nn.Conv2d(inner, inner // 4, 1), nn.Conv2d(inner // 4, inner, 1)
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Hardsigmoid())
        self.project = conv_norm(inner, outputs)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.filter(x)
        y = self.project(y * self.gate(y) if self.gate else y)
        return x + y if self.residual else y


class MobileNetV3(nn.Sequential):
    def __init__(self, width: int, blocks: list[tuple[int, ...]], features: int, hidden: int) -> None:
        super().__init__(conv_norm(3, width, 3, 2), nn.Hardswish())
        for block in blocks:
            self.append(InvertedResidual(width, *block))
            width = block[2]
        self.extend([conv_norm(width, features), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.extend([nn.Linear(features, hidden), nn.Hardswish(), nn.Linear(hidden, 10)])

    def forward(self, pixel_values: Tensor) -> Tensor:
        return super().forward(pixel_values)


# Kernel, inner width, output width, squeeze-and-excite, hard swish, stride.
MOBILENET_LARGE = [
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    *[(5, 120, 40, True, False, 1)] * 2,
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    *[(3, 184, 80, False, True, 1)] * 2,
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    *[(5, 960, 160, True, True, 1)] * 2,
]
MOBILENET_TINY = [
    (3, 4, 4, False, False, 1),
    (3, 12, 6, False, False, 2),
    (5, 24, 8, True, True, 2),
    (5, 24, 8, True, True, 1),
]


def mobilenetv3(tiny: bool) -> Architecture:
    module = MobileNetV3(4, MOBILENET_TINY, 24, 16) if tiny else MobileNetV3(16, MOBILENET_LARGE, 960, 1280)
    return Architecture(module, images(24 if tiny else 192))


def regnet(tiny: bool) -> Architecture:
    """RegNetY-800MF."""
    widths, depths, group = ([8, 16], [1, 2], 4) if tiny else ([64, 128, 320, 768], [1, 3, 8, 2], 16)
    config = hf.RegNetConfig(hidden_sizes=widths, depths=depths, groups_width=group, num_labels=10)
    return Architecture(hf.RegNetForImageClassification(config), images(32 if tiny else 128))


def gpt_neox(tiny: bool) -> Architecture:
    config = hf.GPTNeoXConfig(**encoder_sizes(tiny), **decoder_settings(tiny))
    return text_model(hf.GPTNeoXForCausalLM(config), tiny)


def seq2seq_sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    each_side = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in each_side.items()}
    return {"d_model": width, **sizes}


def bart(tiny: bool) -> Architecture:
    sizes = seq2seq_sizes(16, 2, 2) if tiny else seq2seq_sizes(256, 6, 4)
    return translation_model(hf.BartModel(hf.BartConfig(**sizes, **text_sizes(tiny), use_cache=False)), tiny)


def swin(tiny: bool) -> Architecture:
    side, width, depths = (32, 8, [2, 2]) if tiny else (128, 48, [2, 2, 6, 2])
    sizes = {
        "embed_dim": width,
        "depths": depths,
        "num_heads": [2, 4, 8, 16][: len(depths)],
        "window_size": 4,
    }
    config = hf.SwinConfig(**sizes, image_size=side, num_labels=10, attn_implementation="eager")
    return Architecture(hf.SwinForImageClassification(config), images(side))


class GroupedBottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, stride: int) -> None:
        super().__init__()
        inner = outputs // 2
        grouped = conv_norm(inner, inner, 3, stride, groups)
        self.branch = nn.Sequential(conv_norm(inputs, inner), nn.ReLU(), grouped, nn.ReLU(), conv_norm(inner, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNeXt(nn.Sequential):
    def __init__(self, width: int, groups: int, depths: list[int]) -> None:
        super().__init__(conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        for stage, depth in enumerate(depths):
            outputs = width * (2 if stage else 4)
            self.append(GroupedBottleneck(width, outputs, groups, 2 if stage else 1))
            self.extend(GroupedBottleneck(outputs, outputs, groups, 1) for _ in range(depth - 1))
            width = outputs
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)])

    def forward(self, pixel_values: Tensor) -> Tensor:
        return super().forward(pixel_values)


def resnext(tiny: bool) -> Architecture:
    """ResNeXt-50 at half width: 16 groups, of 4 channels each in the first stage."""
    module = ResNeXt(4, 2, [1, 2]) if tiny else ResNeXt(32, 16, [3, 4, 6, 3])
    return Architecture(module, images(32 if tiny else 128))


BUILDERS = {
    build.__name__: build
    for build in (bert, gpt2, llama, t5, vit, resnet, mobilenetv3, convnext, regnet, gpt_neox, bart, swin, resnext)
}

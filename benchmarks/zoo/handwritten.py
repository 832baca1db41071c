"""Kinds of model that people write directly in torch.nn, with operators that the libraries' models lack."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.zoo.architecture import Architecture, Input, tokens

WIDTH = 8


class SparseExperts(nn.Module):
    """Each token visits its best two experts, so the experts' shapes depend on the data."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.SiLU(), nn.Linear(12, WIDTH)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        scores, chosen = self.router(flat).softmax(-1).topk(2)
        shares = scores / scores.sum(-1, keepdim=True)
        result = flat
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            update = expert(flat[token]) * shares[token, rank, None]
            result = result.scatter_add(0, token[:, None].expand_as(update), update)
        return result.view_as(x)


class RecurrentTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(24, WIDTH)
        self.lstm = nn.LSTM(WIDTH, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 5, batch_first=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.gru(self.lstm(self.embedding(input_ids))[0])[0].log_softmax(-1)


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, 1)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        h = self.project(x)
        weight = functional.leaky_relu(self.score(torch.cat([h[source], h[target]], -1))).exp()
        totals = torch.ones_like(h[:, :1]).scatter_add(0, target[:, None], weight)
        messages = h[source] * weight / totals[target]
        return functional.elu(h.scatter_add(0, target[:, None].expand_as(messages), messages))


class StyleTransfer(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(3, WIDTH, 5, stride=2, padding=2, padding_mode="reflect"),
            nn.InstanceNorm2d(WIDTH, affine=True),
            nn.PReLU(WIDTH),
            nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False),
            nn.ConvTranspose2d(WIDTH, WIDTH, 3, stride=2, padding=1, output_padding=1),
            nn.Mish(),
            nn.Conv2d(WIDTH, 12, 3, padding=2, dilation=2, padding_mode="replicate"),
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=1.5, mode="bicubic"),
        )

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image)


def sparse_experts() -> Architecture:
    return Architecture(SparseExperts(), {"x": Input(("batch", "length", WIDTH))}, {"length": 7})


def recurrent_tagger() -> Architecture:
    return Architecture(RecurrentTagger(), {"input_ids": tokens(24)}, {"length": 7}, fold=False)


def graph_attention() -> Architecture:
    edges = Input((2, "edges"), lambda shape: torch.randint(0, 5, shape))
    inputs = {"x": Input(("nodes", WIDTH)), "edges": edges}
    return Architecture(GraphAttention(), inputs, {"nodes": 6, "edges": 11})


def style_transfer() -> Architecture:
    inputs = {"image": Input(("batch", 3, "height", "width"))}
    return Architecture(StyleTransfer(), inputs, {"height": 13, "width": 18})


BUILDERS = {build.__name__: build for build in (sparse_experts, recurrent_tagger, graph_attention, style_transfer)}

"""The optimiser that a config asks for."""

import torch
from torch import nn

from cnf.experiment.soap import Soap
from cnf.experiment.train_config import TrainConfig


def build_optimizer(config: TrainConfig, flow: nn.Module) -> torch.optim.Optimizer:
    weights = list(flow.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "soap":
        return Soap(groups, config.learning_rate, config.momentum)
    return torch.optim.AdamW(groups, config.learning_rate, (config.momentum, 0.999), fused=True)

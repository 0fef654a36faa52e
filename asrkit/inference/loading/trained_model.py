"""TEMPORARY re-exports."""
# ruff: noqa

from types import SimpleNamespace
from typing import Any
from asrkit.inference import torch_network


class TrainedModel(torch_network.TorchNetwork):
    @property
    def network(self) -> Any:
        return self.acoustic


def describe_model(model: Any, decoder: Any, features: Any, token_set: Any, tokens: Any, lm: Any) -> Any:
    head: Any = SimpleNamespace(token_lm=lm, search="", default_method="", layer_settings={})
    described = torch_network.describe_model(model, decoder, features, token_set, tokens, head, False)
    return {key: value for key, value in described.items() if key not in ("search", "head_settings")}

"""`StartingWeights`, the teacher of a model that learns from itself. It needs no second model in memory."""

from torch import nn
from transformers import PretrainedConfig

from fastmm.training.policy import Policy


class StartingWeights(nn.Module):
    """Stands for the policy's starting weights wherever TRL expects a teacher. The engine runs it, and TRL its head."""

    policy: Policy  # set once the trainer is built, which may load the model and add its adapter

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        self.config = config

    def get_output_embeddings(self) -> nn.Module:
        """Return a module with the `weight` and the `bias` that the policy's head began with."""
        head, own = self.policy.structure.head, nn.Module()
        with self.policy.reference():
            weight, bias = head.weight, getattr(head, "bias", None)
            vars(own).update(weight=weight.detach(), bias=None if bias is None else bias.detach())
        return own

"""Changes to a model that last for one block."""

from torch import nn

from fastmm.utils.scoped import skipping_idle_train_calls


class CountingDropout(nn.Dropout):
    walks = 0

    def train(self, mode=True):
        self.walks += 1
        return super().train(mode)


def test_train_walks_the_model_only_if_a_mode_would_change():
    dropout = CountingDropout()
    model = nn.Sequential(dropout)
    with skipping_idle_train_calls(model, list(model.modules())):
        assert model.train() is model and dropout.walks == 0
        dropout.training = False
        model.train()
        assert dropout.training and dropout.walks == 1
        model.eval()
        assert not model.training and not dropout.training
    assert "train" not in vars(model)

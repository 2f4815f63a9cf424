import pytest
import torch

from xmr.methods.towers import Tower


def test_noise_and_dropout_have_the_stated_strength_in_training_only():
    torch.manual_seed(0)
    tower, features = Tower(None, (801, 300, 4), dropout=0.3, noise=0.5), torch.zeros(201, 801)
    noisy, hidden = tower.prepare_inputs(features), tower.compute_hidden(features)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((0, 0.5), abs=0.005)
    clean = tower.eval().compute_hidden(features)
    assert (hidden[clean > 0] == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert hidden.mean().item() == pytest.approx(clean.mean().item(), rel=0.02)
    assert torch.equal(tower.prepare_inputs(features), features)

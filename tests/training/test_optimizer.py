import copy

import torch

from xmr.training.optimizer import FusedAdamW


def test_the_steps_equal_those_of_torch_optim():
    torch.manual_seed(0)
    actual, rows = torch.nn.Linear(5, 3), torch.randn(8, 5)
    expected = copy.deepcopy(actual)
    optimizer = FusedAdamW(list(actual.parameters()), weight_decay=0.5)
    reference = torch.optim.AdamW(expected.parameters(), lr=0.1, weight_decay=0.5)
    for step in range(5):
        for layer in (actual, expected):
            layer.zero_grad()
            layer(rows).square().sum().backward()
            if step == 2:
                layer.bias.grad = None
        optimizer.apply_gradients(0.1)
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())

import torch

from xmr.training.precision import enable_fast_float32


def test_fast_products_keep_the_precision_of_float32_and_the_setting_is_put_back():
    a, b = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with enable_fast_float32():
        product = a @ b
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    exact = a.double() @ b.double()
    assert (product - exact).norm() < 1e-5 * exact.norm()  # bfloat16 errs by 2e-3

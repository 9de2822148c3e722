import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seafec import Sobel
from tests import literal


@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 12), st.integers(1, 12)))
def test_agrees_with_kornia_and_the_literal_filter(shape):
    import kornia

    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    actual, grad = Sobel()(x), torch.randn_like(x)
    for oracle in (kornia.filters.sobel, literal.sobel):
        expected = oracle(x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, grad, retain_graph=True) for y in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("level", [0, 1, 60000])
def test_flat_input_in_half_precision_has_zero_gradient(dtype, level):
    x = torch.full((1, 2, 5, 5), level, dtype=dtype, requires_grad=True)
    edges = Sobel()(x)
    (1024 * edges).sum().backward()
    torch.testing.assert_close(edges, torch.full_like(x, 1e-3))
    assert not x.grad.any()


def test_steep_edges_do_not_overflow_fp16():
    ramp = (1000 * torch.arange(5.0)).expand(1, 1, 5, 5)
    assert Sobel()(ramp.half())[0, 0, 2, 2] == 1000
    with torch.autocast("cpu", torch.float16):
        assert Sobel()(ramp)[0, 0, 2, 2] == 1000


def test_integer_pixels_do_not_wrap():
    image = torch.randint(256, (3, 6, 6), dtype=torch.uint8)
    torch.testing.assert_close(Sobel()(image), literal.sobel(image[None].float())[0])

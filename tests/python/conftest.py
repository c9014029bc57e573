import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Tests that take this have "cuda" in their names on a GPU, which is how the GPU report finds them."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

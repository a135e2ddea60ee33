import pytest
import torch

pytest.register_assert_rewrite("tests.adapters.torch.compiled.cases")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()

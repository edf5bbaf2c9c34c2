"""Which copies to a device may return before they are done."""

from unittest.mock import Mock

import pytest
import torch

from lace_hf.devices import to_device
from tests.helpers import ROOT


@pytest.mark.parametrize(("name", "non_blocking"), [("cuda:1", True), ("mps", False), ("cpu", False), ("xpu", False)])
def test_only_a_copy_to_cuda_does_not_wait(name, non_blocking):
    to_device(values := Mock(), torch.device(name))
    values.to.assert_called_once_with(torch.device(name), non_blocking=non_blocking)


def test_no_other_code_decides_that():
    sources = (ROOT / "lace_hf").rglob("*.py")
    # The tokens' `to` only passes on what its caller gives.
    assert {path.name for path in sources if "non_blocking" in path.read_text("utf-8")} == {"devices.py", "tokens.py"}

"""The package on the CUDA backend, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SIMULATE = Path(os.environ["MOEKIT_PROGRAMS"]) / "simulate"


@pytest.mark.skipif(not SIMULATE.exists(), reason="built without CUDA")
@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch needs the real runtime")
def test_the_simulator_agrees_with_the_cpu():
    subprocess.run([SIMULATE, sys.executable, "-B", Path(__file__).with_name("on_simulator.py")], check=True)

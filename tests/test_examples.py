"""Each example, run through the Makefile as its README says."""

import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.servers import GRADSTITCH, ROOT, environment
from tests.support.gradients import run

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def make(target, out):
    tools = [f"GRADSTITCH={shlex.join(GRADSTITCH)}", f"PYTHON={shlex.quote(sys.executable)}"]
    command = ["make", "--no-print-directory", "-C", ROOT / "examples", target, f"OUT={out}", *tools]
    return subprocess.run(command, env=environment(), stdout=subprocess.PIPE, text=True, check=True).stdout


def test_forces_relax_the_atoms_and_make_compiles_only_once(tmp_path):
    first, second = make("forces", tmp_path), make("forces", tmp_path)
    assert "energy -6.0000" in first and first.count("1.1225") == 6
    assert "autodiff" in first and "autodiff" not in second


def test_grad_cam_finds_each_stroke(tmp_path):
    lines = make("grad-cam", tmp_path).splitlines()
    horizontal, vertical = (
        np.array([line.split() for line in lines[lines.index(label) + 1 :][:12]]) == "#"
        for label in ("horizontal", "vertical")
    )
    assert set(horizontal.nonzero()[0]) == {2} and set(vertical.nonzero()[1]) == {9}


def test_fine_tuning_teaches_the_model_diagonals(tmp_path):
    make("fine-tune", tmp_path)
    images = np.zeros((2, 1, 12, 12), np.float32)
    images[:, 0, 3:9, 3:9] = np.eye(6), np.eye(6)[::-1]
    logits = run(onnx.load(tmp_path / "tuned.onnx"), {"image": images})["logits"]
    assert logits[0, 0] > logits[0, 1] + 1 and logits[1, 1] > logits[1, 0] + 1

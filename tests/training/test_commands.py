"""From the command line and over HTTP, on a model whose weights lie in a file beside it."""

import base64
import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from schemas.training import TrainStepReply
from tests.servers import gradstitch
from tests.support.gradients import parse, run, session
from tests.training.runs import SGD, SQUARES, train, with_weights

RNG = np.random.default_rng(0)
FROZEN, TRAINED, X = (RNG.normal(size=(32, 32)).astype(np.float32) for _ in range(3))
BATCH = {"x": X, "target": np.zeros_like(X)}
EXPECTED = TRAINED - 0.1 * (X @ FROZEN).T @ (X @ FROZEN @ TRAINED) * 2 / X.size


@pytest.fixture
def model():
    model = parse("g (float[n, 32] x) => (float[n, 32] y) { h = MatMul(x, frozen)  y = MatMul(h, trained) }")
    model.graph.initializer.extend(map(numpy_helper.from_array, (FROZEN, TRAINED), ("frozen", "trained")))
    return model


def test_train_and_write_back(model, tmp_path, server):
    path, out, tuned = tmp_path / "model.onnx", tmp_path / "step", tmp_path / "new" / "tuned.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    options = "--wrt trained --loss mse --optimizer sgd --lr 0.1 --momentum 0.9 --json".split()
    info = json.loads(gradstitch("train-step", path, "--out", out, "--url", server.url, *options).stdout)
    _, state = train(info | {f"{name}Graph": onnx.load(out / f"{name}.onnx") for name in ("step", "init")}, [BATCH])
    np.savez(tmp_path / "state.npz", **state)

    assert gradstitch("write-back", path, tmp_path / "state.npz", "--out", tuned).returncode == 0
    frozen, trained = map(numpy_helper.to_array, onnx.load(tuned).graph.initializer)
    np.testing.assert_array_equal(frozen, FROZEN)
    np.testing.assert_allclose(trained, EXPECTED, atol=1e-4)
    for arguments, code in (
        ((tmp_path / "state.npz", "-o", path), "would_overwrite"),
        ((path, "-o", tuned), "unreadable"),
    ):
        refused = gradstitch("write-back", path, *arguments)
        assert refused.returncode == 1 and code in refused.stderr


def test_the_route(model, client):
    options = {"gradsRequired": ["trained"], "loss": SQUARES, "optimizer": SGD, "graphFormat": "onnx"}
    files = {"fwdGraph": model.SerializeToString()}
    reply = client.post("/train-step", files=files, data={"options": json.dumps(options)}).json()
    parsed = TrainStepReply(**reply)
    for name, graph in ("stepGraph", parsed.step_graph), ("initGraph", parsed.init_graph):
        reply[name] = onnx.load_from_string(base64.b64decode(graph.data))
    np.testing.assert_allclose(train(reply, [BATCH])[1]["trained"], EXPECTED, atol=1e-4)


def test_repeated_losses_keep_their_order(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    command = [
        "train-step",
        path,
        "--out",
        tmp_path,
        *"--wrt trained --loss-tensor y --loss mse --loss-weight 3".split(),
    ]
    assert "once for each loss" in gradstitch(*command).stderr
    info = json.loads(gradstitch(*command, "--loss-weight", "0.5", "--json").stdout)
    graphs = {f"{name}Graph": onnx.load(tmp_path / f"{name}.onnx") for name in ("step", "init")}
    y = X @ FROZEN @ TRAINED
    assert info["targetInputs"] == [None, "target"]
    np.testing.assert_allclose(train(info | graphs, [BATCH])[0], 3 * y.mean() + 0.5 * (y * y).mean(), rtol=1e-4)


@pytest.mark.parametrize(
    ("state", "status", "said"),
    [
        ({"trained": TRAINED + 0.3 * X}, 0, ""),
        ({"trained": X}, 0, "another model's state"),
        ({"trained": np.where(X > 2, np.nan, TRAINED)}, 1, "NaN or infinity in 'trained'"),
        ({"trained": TRAINED, "trained.momentum": X * np.inf}, 1, "NaN or infinity in 'trained.momentum'"),
    ],
)
def test_write_back_looks_at_the_values(model, tmp_path, state, status, said):
    onnx.save(model, path := tmp_path / "model.onnx")
    np.savez(tmp_path / "state.npz", **state)
    done = gradstitch("write-back", path, tmp_path / "state.npz", "--out", tmp_path / "tuned.onnx")
    assert done.returncode == status and (said in done.stderr if said else not done.stderr)
    assert (tmp_path / "tuned.onnx").exists() == (status == 0)


def test_adapters_and_a_new_head(model, tmp_path, server):
    path, head, out = tmp_path / "model.onnx", tmp_path / "head.onnx", tmp_path / "step"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    nodes = "logits = MatMul(y, head)  loss = SoftmaxCrossEntropyLoss(logits, labels)"
    onnx.save(with_weights(f"l (float[n, 32] y, int64[n] labels) => (float loss) {{ {nodes} }}", head=X[:, :9]), head)
    assert "--lora '*'" in gradstitch("inspect", path).stdout
    options = "--lora frozen --rank 2 --alpha 6 --accumulate 2 --include evalGraph --dim n=32 --lr 0.01".split()
    printed = gradstitch("train-step", path, "--out", out, "--loss-graph", head, "--url", server.url, *options).stdout
    assert re.search(r"416 of 2,464 \(16.88%\)\nestimated peak +[\d.]+ kB, .* at n=32\n", printed)
    graphs = {f"{name}Graph": onnx.load(out / f"{name}.onnx") for name in ("step", "init", "eval")}
    batch = {"x": X, "labels": np.arange(32) % 9}
    _, state = train(json.loads((out / "info.json").read_text()) | graphs, [batch] * 4)
    np.savez(saved := tmp_path / "state.npz", **state)
    needed = {entry.name: (batch | state)[entry.name] for entry in graphs["evalGraph"].graph.input}
    expected = run(graphs["evalGraph"], needed)["y"] @ state["head"]

    arguments = "write-back", path, saved, "--loss-graph", head, "--out"
    tuned, file = tmp_path / "tuned.onnx", tmp_path / "tuned.onnx_adapter"
    assert gradstitch(*arguments, tuned).returncode == 0
    np.testing.assert_allclose(run(onnx.load(tuned), {"x": X})["logits"], expected, atol=2e-3)
    assert (tmp_path / "tuned.onnx.data").stat().st_size <= (tmp_path / "weights.bin").stat().st_size + 4096
    assert tuned.stat().st_size < FROZEN.nbytes
    adapter, settings = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    assert gradstitch(*arguments, tuned, "--adapter-out", file).returncode == 0
    adapter.Load(str(file))
    settings.add_active_adapter(adapter)
    np.testing.assert_allclose(session(onnx.load(tuned)).run(["logits"], {"x": X}, settings)[0], expected, atol=2e-3)


def test_the_ipu_target_reads_only_the_weights_that_it_converts(tmp_path):
    model = parse("g (float[1, 512] x) => (float[1, 512] y) { h = MatMul(x, w)  v = Cast<to=1>(d)  y = MatMul(h, v) }")
    weights = {"w": np.eye(512, dtype=np.float32), "d": np.eye(512)}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    (tmp_path / "w").unlink()
    done = gradstitch("autodiff", path, "--out", tmp_path / "out", "--wrt", "x", "--target", "ipu")
    assert done.returncode == 0, done.stderr
    stored = onnx.load(tmp_path / "out" / "fwd.onnx", load_external_data=False).graph.initializer
    assert {w.name: (w.data_type, len(w.raw_data)) for w in stored} == {"w": (1, 0), "d": (1, 512 * 512 * 4)}

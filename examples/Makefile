# `make` compiles each model's gradients, when the model has changed, and runs the examples on them.
# With URL=http://host:8000 a service does the compiling.
GRADSTITCH ?= gradstitch
PYTHON ?= python
OUT ?= build
REMOTE = $(if $(URL),--url $(URL))

.PHONY: all grad-cam forces fine-tune
all: grad-cam forces fine-tune

$(OUT)/cam/joint.onnx: models/strokes.onnxtxt
	$(GRADSTITCH) autodiff $< --out $(@D) $(REMOTE) --wrt features --include jointGraph

$(OUT)/forces/joint.onnx: models/lennard_jones.onnxtxt
	$(GRADSTITCH) autodiff $< --out $(@D) $(REMOTE) --wrt positions --loss energy --include jointGraph

$(OUT)/step/step.onnx: models/strokes.onnxtxt
	$(GRADSTITCH) train-step $< --out $(@D) $(REMOTE) --wrt '*' --loss crossEntropy --lr 0.05

grad-cam: $(OUT)/cam/joint.onnx
	$(PYTHON) grad_cam.py $<

forces: $(OUT)/forces/joint.onnx
	$(PYTHON) forces.py $<

fine-tune: $(OUT)/step/step.onnx
	$(PYTHON) fine_tune.py $(<D) $(OUT)/state.npz
	$(GRADSTITCH) write-back models/strokes.onnxtxt $(OUT)/state.npz --out $(OUT)/tuned.onnx

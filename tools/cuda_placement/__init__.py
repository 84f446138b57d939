"""Lists the floating-point nodes of taps that the real CUDA provider leaves to the CPU.

    python -m tools.cuda_placement [MODEL.onnx...]

It needs Linux, gcc and the `test` extra, and no GPU. It installs onnxruntime-gpu under build/, and
runs it over CUDA libraries that do nothing. That gives the true placement, and no numbers.
Without models, it takes ResNet-50, MiniLM, ViT and a U-Net. The status is 1 if any node is listed.
"""

"""Compare a ported package's kernels with torchvision's, forward and backward, on a GPU.

    PYTHON benchmarks/old_kernels.py dcnv2|mmcv-full

PYTHON is that of the package's environment, which old_sdists.py leaves in its folder.
"""

import importlib
import sys

import torch
from torchvision import ops


def compare(name, got, wanted):
    error = ((got - wanted).abs().max() / wanted.abs().max()).item()
    print(f"{name}: the largest error is {error:.1e} of the largest value")
    assert got.shape == wanted.shape and error < 1e-4


def dcnv2():
    native, geometry = importlib.import_module("_ext"), (3, 3, 1, 1, 1, 1, 1, 1, 2)
    shapes = {"input": (2, 8, 13, 11), "offset": (2, 36, 13, 11), "mask": (2, 18, 13, 11)}
    shapes |= {"weight": (6, 8, 3, 3), "bias": (6,)}
    given = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    wanted = ops.deform_conv2d(**given, padding=1)
    gradient = torch.randn_like(wanted)
    wanted.backward(gradient)
    tensors = [given[name].detach() for name in ("input", "weight", "bias", "offset", "mask")]
    compare("forward", native.dcn_v2_forward(*tensors, *geometry), wanted)
    for name, got in zip(given, native.dcn_v2_backward(*tensors, gradient, *geometry), strict=True):
        compare(f"gradient of {name}", got, given[name].grad)


def mmcv_full():
    # The package's own __init__ needs OpenCV.
    sys.path += importlib.util.find_spec("mmcv").submodule_search_locations
    native = importlib.import_module("_ext")
    corners = torch.rand(2000, 2) * 40
    boxes, scores = (
        torch.cat([corners, corners + 2 + torch.rand(2000, 2) * 20], 1),
        torch.randperm(2000) / 2000,
    )
    kept = native.nms(boxes, scores, 0.5, 0)
    assert torch.equal(kept, ops.nms(boxes, scores, 0.5))
    print(f"nms: the same {len(kept)} boxes")
    image = torch.randn(2, 4, 32, 32, requires_grad=True)
    regions = torch.cat([torch.randint(2, (50, 1)), boxes[:50]], 1)
    wanted = ops.roi_align(image, regions, 7, 0.5, 2, aligned=True)
    gradient, unused, averaged = torch.randn_like(wanted), torch.empty(0), (7, 7, 0.5, 2, 1, True)
    wanted.backward(gradient)
    output, of_image = torch.zeros_like(wanted), torch.zeros_like(image)
    native.roi_align_forward(image.detach(), regions, output, unused, unused, *averaged)
    native.roi_align_backward(gradient, regions, unused, unused, of_image, *averaged)
    compare("roi_align", output, wanted)
    compare("its gradient", of_image, image.grad)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    {"dcnv2": dcnv2, "mmcv-full": mmcv_full}[sys.argv[1]]()

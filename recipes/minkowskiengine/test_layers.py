"""The main layers, forward and backward, against plain torch on a dense grid."""

import MinkowskiEngine as ME
import pytest
import torch
from MinkowskiEngineBackend._C import ConvolutionMode
from torch.nn import functional

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])
SIDE, CHANNELS = 8, 4


@pytest.fixture
def cloud(device):
    """Fill a third of two grids with points."""
    torch.manual_seed(0)
    points = (torch.rand(2, SIDE, SIDE, SIDE) < 0.3).nonzero().int().contiguous().to(device)
    return ME.SparseTensor(torch.randn(len(points), CHANNELS).to(device).requires_grad_(), points)


def cells(sparse):
    batch, *place = sparse.C.long().unbind(1)
    return batch, *(axis // sparse.tensor_stride[0] for axis in place)


def dense(sparse, features=None, empty=0.0):
    """Lay the features on a grid, in double precision, so that the reference never uses TF32."""
    features = (sparse.F if features is None else features).double()
    grid = features.new_full((2, *[SIDE // sparse.tensor_stride[0]] * 3, features.shape[1]), empty)
    return grid.index_put(cells(sparse), features).movedim(-1, 1)


def dense_kernel(layer, size):
    """Return (out, in, x, y, z). MinkowskiEngine's offsets run fastest along x."""
    return layer.kernel.double().unflatten(0, [size] * 3).permute(4, 3, 2, 1, 0)


def assert_same(sparse, grid, *inputs):
    found, expected = sparse.F, grid.movedim(1, -1)[cells(sparse)].float()
    upstream = torch.randn_like(found)
    results = [(one, *torch.autograd.grad(one, inputs, upstream)) for one in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_repeated_points_are_merged(device):
    torch.manual_seed(0)
    points = torch.randint(4, (500, 4), dtype=torch.int32).to(device)
    merged = ME.SparseTensor(torch.ones(500, 1, device=device), points)
    assert sorted(merged.C.tolist()) == points.unique(dim=0).tolist()


@pytest.mark.parametrize("mode", ["DIRECT_GEMM", "COPY_GEMM"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (2, 2)])
def test_convolution(device, cloud, mode, size, stride):
    mode = getattr(ConvolutionMode, mode)
    layer = ME.MinkowskiConvolution(CHANNELS, 8, size, stride, convolution_mode=mode, dimension=3).to(device)
    found = layer(cloud)
    assert len(found) == functional.max_pool3d(dense(cloud).abs().sum(1), stride).count_nonzero()
    expected = functional.conv3d(dense(cloud), dense_kernel(layer, size), None, stride, (size - 1) // 2)
    assert_same(found, expected, cloud.F, layer.kernel)


def test_transposed_convolution(device, cloud):
    coarse = ME.MinkowskiConvolution(CHANNELS, 8, 2, 2, dimension=3).to(device)(cloud)
    layer = ME.MinkowskiConvolutionTranspose(8, 2, 2, 2, dimension=3).to(device)
    expected = functional.conv_transpose3d(dense(coarse), dense_kernel(layer, 2).transpose(0, 1), stride=2)
    assert_same(layer(coarse), expected, coarse.F, layer.kernel)


def test_pruning(device, cloud):
    kept = cloud.F[:, 0] > 0
    found = ME.MinkowskiPruning()(cloud, kept)
    assert sorted(found.C.tolist()) == sorted(cloud.C[kept].tolist())
    assert_same(found, dense(cloud), cloud.F)


def test_max_pooling(cloud):
    expected = functional.max_pool3d(dense(cloud, empty=-1e9), 2)
    assert_same(ME.MinkowskiMaxPooling(2, 2, dimension=3)(cloud), expected, cloud.F)


def test_average_pooling(cloud):
    share = functional.avg_pool3d(dense(cloud, torch.ones_like(cloud.F)), 2)
    expected = functional.avg_pool3d(dense(cloud), 2) / share.clamp(min=1 / 8)
    assert_same(ME.MinkowskiAvgPooling(2, 2, dimension=3)(cloud), expected, cloud.F)

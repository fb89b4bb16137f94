"""The one kernel, which labels connected components, against plain torch. It has no backward pass."""

import pytest
import torch
from sam2.utils.misc import fill_holes_in_mask_scores, get_connected_components
from torch.nn import functional


def components(mask):
    """Number the pixels, and spread the largest number through each component."""
    labels = torch.arange(1.0, mask.numel() + 1, device=mask.device).view_as(mask) * mask
    while not (spread := functional.max_pool2d(labels, 3, 1, 1) * mask).equal(labels):
        labels = spread
    labels = labels.long()
    return labels, labels.flatten().bincount()[labels] * mask


@pytest.mark.parametrize("density", [0.2, 0.4, 0.7])
def test_labels_and_areas(density):
    torch.manual_seed(0)
    masks = torch.rand(3, 1, 38, 70, device="cuda") < density
    (labels, areas), (expected_labels, expected_areas) = get_connected_components(masks), components(masks)
    assert areas.long().equal(expected_areas)
    assert (labels > 0).equal(masks)
    for mask, found, expected in zip(masks, labels, expected_labels, strict=True):
        found, expected = found[mask], expected[mask]
        assert (found[:, None] == found).equal(expected[:, None] == expected)


def test_small_holes_are_filled():
    torch.manual_seed(0)
    scores = torch.rand(2, 1, 64, 64, device="cuda") - 0.3
    areas = components(scores <= 0)[1]
    expected = torch.where((areas > 0) & (areas <= 8), 0.1, scores)
    assert not expected.equal(scores)  # which is what the package returns when its kernel fails
    assert fill_holes_in_mask_scores(scores, 8).equal(expected)

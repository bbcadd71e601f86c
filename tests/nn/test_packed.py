import copy
import pickle

import numpy as np
import pytest
import torch
from samples import images

import sigmaview
from sigmaview.nn.backbones import build_backbone
from sigmaview.nn.packed import attend, packed_copy
from sigmaview.recipes import make_config

on_x86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="packing needs an x86 CPU")


def backbone(name, size):
    """Every weight is random, so that none can be left out unnoticed."""
    torch.manual_seed(0)
    net = build_backbone(make_config("scratch", {"backbone": name, "size": size}), download=False).eval()
    for weight in net.parameters():
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, -0.5, 1)
    return net


@on_x86
@pytest.mark.parametrize(
    ("name", "size", "packs"),
    [
        ("vit_small_patch14_dinov2", 56, True),
        ("test_vit", 64, True),
        ("test_vit2", 64, False),  # a tanh GELU
        ("test_vit4", 64, False),  # RMS norms
        ("test_resnet", 32, False),
        ("convnet", 32, False),
    ],
)
@torch.no_grad()
def test_a_packed_copy_gives_the_backbones_own_features(name, size, packs):
    net, x = backbone(name, size), torch.rand(3, 3, size, size)
    expected = net.with_maps(x)
    exact = packed_copy(net, torch.float32)
    assert ("_PackedBlock" in repr(exact)) >= packs
    torch.testing.assert_close(exact.with_maps(x), expected, rtol=1e-3, atol=1e-3)
    rounded = packed_copy(net, torch.bfloat16)(x.bfloat16()).float()
    assert (rounded - expected[0]).norm() < 0.03 * expected[0].norm()
    torch.testing.assert_close(net.with_maps(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("spread", "shift"), [(0.3, 0), (1, 0), (1, 3), (1, -3)])
def test_attention_in_bf16_is_exact_to_rounding_however_large_the_logits(spread, shift):
    qkv = torch.randn(3, 2, 4, 37, 16, generator=torch.Generator().manual_seed(0)) * spread
    qkv[0] += 3
    qkv[1] += shift
    qkv = qkv.bfloat16()
    queries, keys, values = qkv.double()
    expected = (queries @ keys.mT).softmax(dim=-1) @ values
    assert (attend(qkv) - expected).norm() < 0.006 * expected.norm()


def test_a_model_follows_changed_weights_and_can_be_copied(frozen):
    model, pixels = sigmaview.load(frozen.folder), images("known_digits")[:5]
    before = model.embed(pixels)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.embed(pixels), before)
    with torch.no_grad():
        model.network.backbone.net.blocks[0].mlp.fc2.bias[0] += 50
        expected = model.network(torch.nn.functional.interpolate(torch.zeros(1, 3, 8, 8), model.config.side))
    np.testing.assert_allclose(model.embed(np.zeros_like(pixels[:1])), expected, atol=0.1)
    assert abs(model.embed(pixels) - before).max() > 1

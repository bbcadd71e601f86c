import json

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from sigmaview.config import Config
from sigmaview.errors import SigmaviewError
from sigmaview.nn import DrawwiseBatchNorm, GaussianHead, Network
from sigmaview.nn.backbones import view_side
from sigmaview.nn.convnet import ConvNet
from sigmaview.nn.sizes import natural_size, size_that_sees_all
from sigmaview.recipes import make_config


@pytest.mark.parametrize("eager_cpu", [True, False])
def test_batch_norm_treats_each_view_and_draw_as_its_own_batch(eager_cpu, monkeypatch):
    monkeypatch.setattr("sigmaview.nn.projector.is_eager_cpu", lambda x: eager_cpu)
    torch.manual_seed(0)
    x = (torch.randn(2, 3, 8, 5) + torch.randn(2, 3, 1, 5)).requires_grad_()
    weights, ours, each = torch.randn(2, 3, 8, 5), DrawwiseBatchNorm(5), [torch.nn.BatchNorm1d(5) for _ in range(6)]
    expected = torch.stack([norm(batch) for norm, batch in zip(each, x.flatten(0, 1), strict=True)]).view_as(x)
    result = ours(x)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), x) for y in (result, expected)))
    torch.testing.assert_close(ours.running_mean, torch.stack([norm.running_mean for norm in each]).mean(0))
    torch.testing.assert_close(ours.running_var, torch.stack([norm.running_var for norm in each]).mean(0))


def test_sigma_is_bounded_keeps_a_gradient_and_ignores_autocast():
    head = GaussianHead(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        sigma = head(1e4 * torch.randn(50, 4)).sigma
    assert sigma.dtype == torch.float32 and sigma.min() >= 0.00999 and sigma.max() <= 5.001
    torch.nn.init.constant_(head.log_variance.bias, 20)
    head(torch.zeros(1, 4)).sigma.sum().backward()
    assert (head.log_variance.bias.grad > 0).all()


def test_convnet_stays_under_50_million_multiply_adds():
    with FlopCounterMode(display=False) as counter:
        ConvNet(32).eval()(torch.rand(1, 3, 32, 32))
    assert 20e6 < counter.get_total_flops() / 2 <= 50e6


@pytest.mark.parametrize(("size", "kernel", "pooled"), [(32, 3, False), (96, 7, True)])
def test_the_resnet_stem_follows_the_size(size, kernel, pooled):
    net = Network(Config(size=size)).backbone.net
    assert net.conv1.kernel_size == (kernel, kernel) and isinstance(net.maxpool, torch.nn.MaxPool2d) == pooled


@pytest.mark.parametrize("name", ["resnet10t", "test_vit", "test_efficientnet", "test_convnext"])
def test_maps_come_with_the_same_vector(name):
    backbone, images = Network(Config(backbone=name, size=64)).backbone.eval(), torch.rand(2, 3, 64, 64)
    pooled, maps = backbone.with_maps(images, (1 / 3, 1 / 2, 1))
    torch.testing.assert_close(pooled, backbone(images))
    assert pooled.shape == (2, backbone.width) and [values.ndim for values in maps] == [4, 4, 4]


def test_an_unknown_backbone_is_named():
    with pytest.raises(SigmaviewError, match="Unknown backbone 'resnet17'"):
        Network(Config(backbone="resnet17", size=32))


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (ConnectionError("no route"), "no route.*hf download timm/resnet18.a1_in1k.*--recipe scratch"),
        (PermissionError(13, "Read-only file system", "/cache/hub"), "/cache/hub: Read-only file system. Set HF_HOME"),
        (MemoryError(), "^Out of memory"),
    ],
)
def test_a_failed_download_names_its_cause_and_remedy(monkeypatch, error, remedy):
    def failing(*arguments, **options):
        raise error

    monkeypatch.setattr("timm.create_model", failing)
    with pytest.raises(SigmaviewError, match=remedy):
        Network(Config(size=32, pretrained=True), download=True)


@pytest.mark.parametrize(
    ("name", "asked", "used"),
    [
        ("vit_small_patch14_dinov2", 180, 182),
        ("vit_small_patch14_dinov2", 256, 252),
        ("vit_small_patch14_dinov2", 1024, 1022),
        ("test_vit", 72, 80),
        ("test_convnext", 100, 96),
        ("swin_tiny_patch4_window7_224", 225, 224),
        ("resnet10t", 101, 101),
        ("tf_efficientnet_b0", 100, 100),
        ("convnet", 33, 33),
        ("convnet", 102, 101),
    ],
)
def test_the_size_is_the_nearest_that_shows_every_pixel(name, asked, used):
    assert size_that_sees_all(Config(backbone=name, size=asked)) == used


@pytest.mark.parametrize(
    ("name", "size"), [("vit_small_patch14_dinov2", 168), ("aimv2_large_patch14_224", 168), ("resnet18", 224)]
)
def test_the_natural_size_follows_the_backbones_patches(name, size):
    assert natural_size(Config(backbone=name, pretrained=True), 500) == size


@pytest.mark.parametrize(("typical", "size"), [(32, 84), (100, 100), (500, 168)])
def test_only_a_backbone_that_learns_follows_the_size_of_small_images(typical, size):
    sizes = [natural_size(make_config(recipe), typical) for recipe in ("tune", "adapt")]
    assert sizes == [size, 168]


@pytest.mark.parametrize("options", [{}, {"no_embed_class": True, "reg_tokens": 2}])
def test_a_transformer_takes_a_smaller_view_as_timm_s_dynamic_form_does(options):
    fixed = json.dumps(options | {"dynamic_img_size": False})
    config = make_config("tune", {"backbone": "test_vit", "size": 96, "backbone_options": fixed})
    backbone = Network(config).backbone
    dynamic = timm.create_model("test_vit", img_size=96, num_classes=0, dynamic_img_size=True, **options)
    dynamic.load_state_dict(backbone.net.state_dict())
    assert view_side(backbone, config) == 64
    view = torch.rand(2, 3, 64, 64)
    ours, theirs = backbone(view), dynamic((view - backbone.mean) / backbone.std)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours[:, 0].sum(), backbone.net.pos_embed),
        torch.autograd.grad(theirs[:, 0].sum(), dynamic.pos_embed),
    )

"""Backbones and losses that come in, and backbones that go out."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import PARTS, TINY, images, scenes
from torch import nn

import sigmaview
from sigmaview.errors import SigmaviewError
from sigmaview.losses import VICRegLoss

EXACT = {"epochs": 1, "projector_width": 32, "precision": "fp32"}
DIGITS = images("training")[:64]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_tuned_backbone_goes_to_timm_and_back_with_the_same_features(name, command, tmp_path):
    pictures = scenes(40, 0)
    tuned = sigmaview.fit(
        pictures, tmp_path / "tuned", recipe="tune", backbone=name, pretrained=False, size=80, space="z", **EXACT
    )
    assert command("export", tuned.folder, "--backbone", "-o", tmp_path / "out")[0] == 0
    net = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    expected = tuned.embed(pictures[:3])
    np.testing.assert_allclose(
        net(torch.stack([transform(Image.fromarray(each)) for each in pictures[:3]])).detach(), expected, atol=1e-4
    )
    for number, source in enumerate([f"local-dir:{tmp_path / 'out'}", tmp_path / "tuned"]):
        sigmaview.fit(pictures[:4], tmp_path / f"again-{number}", backbone=source, detail=128 * number, **EXACT)
    shutil.rmtree(tmp_path / "out")
    np.testing.assert_allclose(sigmaview.load(tmp_path / "again-0").embed(pictures[:3]), expected, atol=1e-4)
    weights = sigmaview.load(tmp_path / "again-1").network.backbone.state_dict()
    torch.testing.assert_close(weights, tuned.network.backbone.state_dict(), check_stride=False)


def test_a_folder_s_own_arguments_and_normalisation_are_kept(tmp_path):
    net = timm.create_model(
        "test_vit", depth=2, img_size=32, num_classes=0, pretrained_cfg_overlay={"mean": (0.1,) * 3}
    ).eval()
    timm.models._hub.save_for_hf(
        net, tmp_path / "net", model_args={"depth": 2, "img_size": 32}, safe_serialization=True
    )
    sigmaview.fit(DIGITS[:6], tmp_path / "model", backbone=f"local-dir:{tmp_path / 'net'}", size=32, **EXACT)
    pixels = scenes(2, 0)[:, :32, :32]
    expected = net((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.1) / 0.5).detach()
    np.testing.assert_allclose(sigmaview.load(tmp_path / "model").embed(pixels), expected, atol=1e-4)
    with pytest.raises(SigmaviewError, match="did not write"):
        sigmaview.load(tmp_path / "model").export_backbone(tmp_path / "net")
    with pytest.raises(SigmaviewError, match="weights would be lost"):
        sigmaview.load(tmp_path / "model").export_backbone(tmp_path / "model", overwrite=True)


def test_a_convnet_goes_into_another_model_but_not_to_timm(trained, tmp_path):
    again = sigmaview.fit(DIGITS[:4], backbone=trained, epochs=1)
    np.testing.assert_allclose(again.embed(DIGITS[:4]), trained.embed(DIGITS[:4]), atol=1e-4)
    with pytest.raises(SigmaviewError, match="timm cannot build convnet"):
        trained.export_backbone(tmp_path)


def test_options_cannot_make_timm_read_a_file():
    with pytest.raises(SigmaviewError, match="leave checkpoint_path out"):
        sigmaview.fit(DIGITS, **PARTS, backbone_options=json.dumps({"checkpoint_path": "elsewhere"}))


def own_module(width=16, maps=False):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), *[] if maps else [nn.Flatten(), nn.Linear(36 * width, 12)])


@pytest.mark.parametrize(
    ("maps", "settings"), [(False, TINY), (True, {"size": 8, "epochs": 1}), (False, {"size": 8, "epochs": 1})]
)
def test_a_model_with_a_module_asks_for_it_and_leaves_the_original_alone(maps, settings, tmp_path):
    module = own_module(maps=maps)
    before = module[0].weight.clone()
    model = sigmaview.fit(DIGITS, tmp_path / "model", backbone=module, **settings)
    assert torch.equal(module[0].weight, before)
    assert torch.equal(model.network.backbone.net[0].weight, before) == model.config.frozen
    for wrong, message in (
        (None, "own module, a Sequential"),
        (nn.Sequential, "an instance"),
        (nn.Sequential(*(nn.Tanh() if isinstance(each, nn.ReLU) else each for each in module)), "other features"),
        (own_module(8, maps), r"0.bias is \[16\] there, and \[8\]"),
    ):
        with pytest.raises(SigmaviewError, match=message):
            sigmaview.load(tmp_path / "model", backbone=wrong)
    loaded = sigmaview.load(tmp_path / "model", backbone=own_module(maps=maps))
    np.testing.assert_allclose(loaded.score(DIGITS[:5])["score"], model.score(DIGITS[:5])["score"], atol=1e-4)


def test_a_module_that_does_not_fit_is_explained():
    with pytest.raises(SigmaviewError, match=r"cannot take \[n, 3, 32, 32\]"):
        sigmaview.fit(DIGITS, backbone=own_module(), size=32)
    swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=64, embed_dim=24, num_classes=0, global_pool="")
    with pytest.raises(SigmaviewError, match="channels seem to come last"):
        sigmaview.fit(DIGITS, backbone=swin, size=64)


def test_an_own_loss_trains_as_the_same_built_in_one_and_hooks_change_nothing(tmp_path):
    lines, settings = [], TINY | {"draws": 2, "precision": "fp32"}

    def on_epoch(network, epoch):
        return {"epoch": -1, "mine": network(torch.rand(4, 3, 8, 8)).shape[1] + epoch}

    def loss(a, b):
        assert a.shape == b.shape == (32, 32)
        return VICRegLoss()(a, b)

    own = sigmaview.fit(DIGITS, tmp_path / "own", loss=loss, on_log=lines.append, on_epoch=on_epoch, **settings)
    assert lines == sigmaview.load(tmp_path / "own").metrics and [line["mine"] for line in lines] == [513, 514]
    built_in = sigmaview.fit(DIGITS, **settings)
    np.testing.assert_allclose(
        [line["loss"] for line in own.metrics], [line["loss"] for line in built_in.metrics], rtol=1e-3
    )
    np.testing.assert_allclose(own.embed(DIGITS[:2]), built_in.embed(DIGITS[:2]), atol=0.02)


def test_tune_gives_a_module_only_its_own_size():
    module = timm.create_model("test_vit", img_size=48, num_classes=0)
    assert sigmaview.fit(DIGITS, recipe="tune", backbone=module, size=48, **EXACT).config.views.shrink == 1


def test_only_the_last_share_of_the_weights_learns():
    module = own_module()
    learned = sigmaview.fit(DIGITS, backbone=module, learned_share=0.5, **TINY).network.backbone.net
    assert torch.equal(learned[0].weight, module[0].weight) and not torch.equal(learned[3].weight, module[3].weight)


def test_a_held_layer_keeps_its_statistics_and_a_small_set_is_told_that_it_moves_little(capsys):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 64, 3), nn.BatchNorm2d(64))
    settings = {"recipe": "tune", "size": 8, "epochs": 2, "on_epoch": lambda *_: None}
    learned = sigmaview.fit(DIGITS, backbone=module, **settings).network.backbone.net
    assert not learned[1].running_mean.any() and learned[3].running_mean.any()
    assert "hardly move" in capsys.readouterr().err


def test_a_module_that_is_random_in_evaluation_still_loads(tmp_path):
    class Noisy(nn.Conv2d):
        def forward(self, images):
            return nn.functional.dropout(super().forward(images), 0.5)

    sigmaview.fit(DIGITS, tmp_path / "m", backbone=Noisy(3, 16, 8), size=8, epochs=1)
    assert sigmaview.load(tmp_path / "m", backbone=Noisy(3, 16, 8)).embed(DIGITS[:2]).shape == (2, 16)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss": lambda a, b: (a - b).square().mean().detach()}, "no gradient"),
        ({"loss": lambda a, b: a.mean() * torch.nan}, "step. Check your loss"),
        ({"loss": nn.MSELoss}, "an instance"),
        ({"backbone": {"weight": torch.ones(1)}}, "an instance"),
        ({"on_epoch": lambda *_: 0.5}, "a dict of numbers"),
    ],
)
def test_a_mistake_in_what_is_brought_is_named(mistake, message):
    with pytest.raises(SigmaviewError, match=message):
        sigmaview.fit(DIGITS, **TINY | mistake)

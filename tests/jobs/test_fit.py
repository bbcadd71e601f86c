import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from samples import FROZEN, TINY, images, write_folder

import sigmaview
from sigmaview.errors import SigmaviewError
from sigmaview.model.extractor import FeatureExtractor
from sigmaview.nn.convnet import ConvNet
from sigmaview.train.loop import Trainer


def images_used(model):
    facts = model.info()
    return facts["reference_images"] + facts["calibration_images"] + len(facts["intruders"])


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        (sigmaview.fit, FROZEN),
        (sigmaview.fit, FROZEN | {"bank_size": 40}),
        (sigmaview.fit, TINY),
        (sigmaview.audit, FROZEN),
    ],
)
def test_each_image_is_embedded_once(job, settings, monkeypatch):
    seen, forward = Counter(), FeatureExtractor.forward

    def counting(self, batch, *rest):
        seen.update(image.numpy().tobytes() for image in batch)
        return forward(self, batch, *rest)

    monkeypatch.setattr(FeatureExtractor, "forward", counting)
    monkeypatch.setattr("sigmaview.jobs.extraction.SPOOLED_BYTES", 1000)
    for module in ("views.degrade", "curate.uncertainty"):
        monkeypatch.setattr(f"sigmaview.{module}.degraded", torch.rand_like)
    monkeypatch.setattr(
        "sigmaview.model.self_check.with_fault", lambda pixels, *_: np.uint8(np.random.rand(*pixels.shape) * 255)
    )
    job(images("training")[:60], **settings | {"views": {"count": 2, "jitter": 1, "exposure": 0.9, "shift": 0.2}})
    assert len(seen) > 60 and max(seen.values()) == 1


@pytest.mark.parametrize("deleted", [slice(0, None, 2), slice(10, None)])
def test_files_that_go_during_training_are_left_out_or_an_error(digit_folder, deleted, tmp_path, monkeypatch):
    folder, run = shutil.copytree(digit_folder, tmp_path / "images"), Trainer.run

    def run_and_delete(*arguments):
        run(*arguments)
        for path in sorted(folder.iterdir())[deleted]:
            path.unlink()

    monkeypatch.setattr(Trainer, "run", run_and_delete)
    if deleted.step is None:
        with pytest.raises(SigmaviewError, match="can no longer be read"):
            sigmaview.fit(folder, **TINY, canvas=16)
        return
    model = sigmaview.fit(folder, **TINY, canvas=16, holdout=0.4)
    assert all((folder / name).exists() for name in model.scorer.record.reference_ids)
    assert images_used(model) == 100
    assert model.score(np.zeros((1, 16, 16), np.uint8))["foreign"].all()


def test_paint_on_the_right_and_bottom_edge_changes_the_score():
    model = sigmaview.fit(images("training")[:30], **FROZEN | {"backbone": "vit_tiny_patch16_224", "size": 37})
    clean = images("known_digits")[0].repeat(10, axis=0).repeat(10, axis=1)
    painted = clean.copy()
    painted[-5:], painted[:, -5:] = 255, 255
    before, after = model.score([clean, painted])["score"]
    assert model.config.size == 32 and after > before + 0.05


def test_the_summary_gives_the_rank_and_warns_of_one_dominant_direction(trained, monkeypatch):
    assert "effective rank" in " ".join(trained.summary()) and "Warning" not in " ".join(trained.summary())
    with_maps = ConvNet.with_maps

    def stretched(self, batch, depths):
        pooled, maps = with_maps(self, batch, depths)
        return pooled + 300 * batch.mean(dim=(1, 2, 3))[:, None] * (not self.training), maps

    monkeypatch.setattr(ConvNet, "with_maps", stretched)
    monkeypatch.setattr("sigmaview.jobs.steps.COLLAPSED_RANK", 1)
    model = sigmaview.fit(images("training")[:80], **TINY)
    assert np.isfinite(model.score(images("known_digits")[:5])["score"]).all()  # the rotation loss overflows here
    assert model.info()["top_share"] > 0.98 and "Warning: one direction holds" in " ".join(model.summary())


def test_tune_moves_the_backbone_by_its_share_of_the_rate_once_it_has_warmed_up():
    def fitted(share, warmup=0):
        settings = FROZEN | {
            "recipe": "tune",
            "size": 32,
            "epochs": 8,
            "lr": 3e-3,
            "backbone_lr_share": share,
            "backbone_warmup_images": warmup,
            "weight_decay": 0,
            "precision": "fp32",  # the loss of so short a run moves with the rounding of bf16
        }
        return sigmaview.fit(images("training")[:120], **settings)

    def weights(model):
        return torch.cat([weight.flatten() for weight in model.network.backbone.parameters()])

    still, slow, fast, warming = map(fitted, (0, 0.003, 0.3, 0.3), (0, 0, 0, 4480))
    moved = [float((weights(each) - weights(still)).detach().norm()) for each in (slow, fast, warming)]
    assert 0 < 10 * moved[2] < moved[1]
    assert 0 < 10 * moved[0] < moved[1] and fast.metrics[-1]["loss"] < still.metrics[-1]["loss"]
    assert "early_patch" not in fast.scorer.record.detectors["default"]["parts"]
    assert images_used(fast) == 120


def test_a_folder_with_a_test_split_is_fitted_on_its_training_split(tmp_path, capsys):
    write_folder(tmp_path / "train" / "good", images("training")[:30])
    write_folder(tmp_path / "test" / "broken", images("photo_crops")[:10])
    write_folder(tmp_path / "ground_truth" / "broken", images("photo_crops")[10:20])
    write_folder(tmp_path / "train" / "masks", images("photo_crops")[20:25])
    (tmp_path / "train").rename(tmp_path / "Train_set")
    assert sigmaview.fit(tmp_path, **FROZEN).info()["reference_images"] == 30
    assert "train split" in capsys.readouterr().err


def test_the_library_leaves_the_allocator_to_the_command_line(command, digit_folder, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("sigmaview.runtime.allocator.ctypes.CDLL", lambda *given, **_: calls.append(given) or 1 / 0)
    sigmaview.fit(images("training")[:40], **TINY)
    assert not calls
    with pytest.raises(ZeroDivisionError):
        command("fit", digit_folder, "-o", tmp_path / "m")

import gc
from pathlib import Path

import pytest
import torch
from samples import CRITIC_WIDTH, FROZEN, PARTS, TINY, images, parts, write_folder

import sigmaview
from sigmaview.cli.main import main

gc.set_threshold(200_000)  # as the command line does: torch's lasting objects make each collection slow


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images, which lies beside a developer's checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real images are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGMAVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def narrow_critics():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sigmaview.train.mine.HIDDEN", CRITIC_WIDTH)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def digit_folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("digits"), images("training")[:200])


@pytest.fixture(scope="session")
def trained(digit_folder, tmp_path_factory, private_cache):
    return sigmaview.fit(digit_folder, tmp_path_factory.mktemp("trained") / "model", **TINY)


@pytest.fixture(scope="session")
def frozen(digit_folder, tmp_path_factory, private_cache):
    return sigmaview.fit(digit_folder, tmp_path_factory.mktemp("frozen") / "model", **FROZEN)


@pytest.fixture(scope="session")
def inspector(tmp_path_factory, private_cache):
    return sigmaview.fit(parts(60, 0), tmp_path_factory.mktemp("parts") / "model", **PARTS)


@pytest.fixture(params=["trained", "frozen"])
def fitted(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def command(capsys):
    """Run the command line in this process, and return its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def plain_map(monkeypatch):
    """Spare a test that does not look at the map its t-SNE."""
    monkeypatch.setattr("sigmaview.report.layout._tsne", lambda points: points[:, :2])

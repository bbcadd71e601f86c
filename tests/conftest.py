from pathlib import Path

import pytest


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

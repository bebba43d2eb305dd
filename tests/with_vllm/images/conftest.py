import functools

import pytest

from tests.with_vllm.images.vision import save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))

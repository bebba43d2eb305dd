import pytest

from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.routing.expanding import _checked


def test_neighbouring_images_may_share_one_token_and_no_more():
    question = pb.ExpandImagesRequest(images=[pb.Image(), pb.Image()])

    def answer(second_offset):
        images = [pb.Image(offset=1, length=5), pb.Image(offset=second_offset, length=5)]
        return pb.ExpandImagesResponse(token_ids=pack_tokens(range(12)), images=images)

    assert _checked(answer(5), question) == answer(5)
    with pytest.raises(Refusal, match="chat's order"):
        _checked(answer(4), question)

"""A worker's images, through vLLM's real processors."""

import asyncio
import hashlib
import io
import math
import struct
import threading
import time
import weakref
import zlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from vllm.config import ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.media.image import ImageMediaIO

from kvtier.core.blocks import Owner, Policy
from kvtier.core.keys import Key, pack_tokens, unpack_tokens
from kvtier.core.media import image_extras
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.sampling import Sampling
from kvtier.core.units import MIB
from kvtier_workers import messages as m
from kvtier_workers.vllm.media import media_extras
from kvtier_workers.vllm.worker import images as images_module
from kvtier_workers.vllm.worker.image_memory import ImageMemory
from kvtier_workers.vllm.worker.image_processor import ImageProcessor
from kvtier_workers.vllm.worker.images import ExpansionDiffersError, Images
from kvtier_workers.vllm.worker.relay import EngineRelay
from tests.pictures import picture
from tests.waiting import until
from tests.with_vllm.images.vision import IMAGE_TOKENS, PLACEHOLDERS

CAT, DOG = picture(1), picture(2, (90, 40), mode="RGBA")


class Rig:
    def __init__(self, folder, family):
        config = ModelConfig(str(folder), dtype="float32")
        self.vllms = MULTIMODAL_REGISTRY.create_processor(config)
        self.placeholder = PLACEHOLDERS[family]
        self.processor = ImageProcessor.of(self.vllms, config)
        self.process = self.processor.process = mock.Mock(wraps=self.processor.process)
        self.images = Images(self.processor, 64 * MIB, ImageMemory(64 * MIB))

    def prompt(self, count):
        return self.vllms.info.get_tokenizer().encode("Look\n" + f"{self.placeholder} and " * count + "say.")

    async def expand(self, *files, tenant="acme", max_tokens=1000, prompt=None):
        images = tuple(m.Image(hashlib.sha256(file).digest(), file, 0, 0) for file in files)
        packed = pack_tokens(prompt or self.prompt(len(files)))
        scope = m.ImageScope(root(tenant), tenant, tenant, True, math.inf)
        return await self.images.expand(m.Expand("1", packed, images, scope, max_tokens))

    async def submit(self, *files, tenant="acme", **cache):
        expanded = await self.expand(*files, tenant="router")
        self.process.reset_mock()
        places = zip(files, expanded.places, strict=True)
        images = tuple(m.Image(hashlib.sha256(file).digest(), file, *place) for file, place in places)
        params = m.CacheParams(root(tenant), Owner(tenant, ""), time.monotonic(), **cache)
        return m.Submit(
            "1",
            expanded.packed_tokens,
            Sampling(max_tokens=1),
            params,
            images=images,
            unexpanded_tokens=pack_tokens(self.prompt(len(files))),
            processed_image_bytes=expanded.processed_image_bytes,
        )

    async def engine_input(self, *files, **options):
        return await self.input_of(await self.submit(*files, **options))

    async def input_of(self, submit, before=()):
        async with self.images.engine_input(submit, [*before, *unpack_tokens(submit.packed_tokens)]) as given:
            return given


def root(tenant):
    return Key(hashlib.sha256(tenant.encode()).digest())


@pytest.fixture
def rig(vision_model):
    return Rig(vision_model("smolvlm"), "smolvlm")


@pytest.mark.parametrize("family", list(PLACEHOLDERS))
async def test_tokens_and_tensors_are_those_that_vllm_makes_of_the_whole_prompt(vision_model, family):
    rig, files = Rig(vision_model(family), family), [CAT, DOG, CAT]
    items = rig.vllms.info.parse_mm_data({"image": [ImageMediaIO().load_bytes(file).media for file in files]})
    theirs = rig.vllms(rig.prompt(3), items)
    with mock.patch.object(rig.processor, "_apply_together", side_effect=AssertionError):
        ours = await rig.engine_input(*files)
    assert rig.processor.input.placeholder == PLACEHOLDERS[family] and rig.process.call_count == 2
    assert (ours["prompt_token_ids"], ours["mm_placeholders"]) == (
        theirs["prompt_token_ids"],
        theirs["mm_placeholders"],
    )
    for our, their in zip(ours["mm_kwargs"]["image"], theirs["mm_kwargs"]["image"], strict=True):
        assert torch.equal(our["pixel_values"].data, their["pixel_values"].data)


async def test_the_connector_makes_the_keys_that_a_router_makes(rig):
    submit = await rig.submit(CAT, DOG)
    given = await rig.input_of(submit)
    named = zip(given["mm_hashes"]["image"], given["mm_placeholders"]["image"], strict=True)
    features = [mock.Mock(mm_hash=name, mm_position=place) for name, place in named]
    assert media_extras(features, 16)[0] == image_extras(root("acme"), submit.images, 16)


def test_a_standalone_vllms_own_name_for_an_image_is_taken_for_a_digest(rig):
    given = rig.vllms(rig.prompt(1), rig.vllms.info.parse_mm_data({"image": [ImageMediaIO().load_bytes(CAT)]}))
    feature = mock.Mock(mm_hash=given["mm_hashes"]["image"][0], mm_position=given["mm_placeholders"]["image"][0])
    assert len(media_extras([feature], 16)[0]) == IMAGE_TOKENS // 16 + 1


async def test_nothing_of_an_image_is_shared_between_tenants_or_outlasts_a_purge(rig):
    async def name_and_work(**options):
        given = await rig.engine_input(CAT, **options)
        return given["mm_hashes"]["image"][0], rig.process.call_count

    (name, first), again, (others, other) = [await name_and_work(tenant=each) for each in ("acme", "acme", "other")]
    assert (first, again, other) == (1, (name, 0), 1) and others != name
    uncached, work = await name_and_work(mode=CacheMode.OFF)
    assert work == 1 and uncached != name
    rig.images.purge(PurgeTarget(keys=frozenset([root("a block")]), key_tenants=frozenset(["acme"])))
    assert [await name_and_work(), await name_and_work(tenant="other")] == [(name, 1), (others, 0)]


async def test_a_request_that_came_before_a_purge_leaves_no_image_behind(rig):
    earlier = await rig.submit(CAT)
    rig.images.purge(PurgeTarget(tenants=frozenset(["acme"])))
    await rig.input_of(earlier)
    await rig.engine_input(CAT)
    assert rig.process.call_count == 1


async def test_no_use_keeps_a_processed_image_past_the_maximum_age(rig, monkeypatch):
    submit, work = await rig.submit(CAT, policy=Policy(max_age_s=3600)), []
    for now in (0, 2000, 3601):
        monkeypatch.setattr(images_module, "time", mock.Mock(monotonic=mock.Mock(return_value=now)))
        await rig.input_of(submit)
        work.append(rig.process.call_count)
    assert work == [1, 1, 2]


class Relay:
    """A worker's relay, to a vLLM that only keeps the requests. `tensors` is what is alive of their images."""

    def __init__(self, rig, limit_bytes):
        self.service, self.scheduler, self.in_vllm, self.tensors = mock.Mock(), mock.Mock(), [], weakref.WeakSet()
        engine = mock.Mock(generate=self._generate, model_config=mock.Mock(max_model_len=1024))
        images = Images(rig.processor, 0, ImageMemory(limit_bytes))
        relay = EngineRelay(engine, {}, self.service, self.scheduler, images)
        relay._serving, self.hear = True, relay._hear_service

    def held_bytes(self):
        return sum(tensor.nbytes for tensor in self.tensors)

    async def _generate(self, given, sampling, ticket, lora_request):
        self.in_vllm.append(int(ticket))
        self.tensors.update(field.data for item in given["mm_kwargs"]["image"] for field in item.values())
        yield await asyncio.Future()


async def test_requests_beyond_the_limit_wait_unprocessed_and_another_tenants_passes_them(rig):
    flood, quiet = await rig.submit(CAT, DOG), await rig.submit(CAT, tenant="quiet")
    relay = Relay(rig, 2 * flood.processed_image_bytes)
    for number in range(20):
        relay.hear(replace(flood, request_id=str(number)))
    relay.hear(replace(quiet, request_id="quiet"))
    await until(lambda: len(relay.in_vllm) == 3)
    assert sorted(relay.in_vllm) == [0, 1, 20] and rig.process.call_count == 5
    counted_bytes = 2 * flood.processed_image_bytes + quiet.processed_image_bytes
    assert 0.8 * counted_bytes < relay.held_bytes() <= counted_bytes
    for name in ("quiet", "0"):
        relay.hear(m.Cancel(name))
    await until(lambda: 2 in relay.in_vllm)
    assert len(relay.in_vllm) == 4 and relay.held_bytes() <= 2 * flood.processed_image_bytes
    relay.hear(m.Stop())


async def test_a_request_above_the_limit_is_refused_unprocessed(rig):
    submit = await rig.submit(CAT, CAT)
    relay = Relay(rig, (await rig.submit(CAT)).processed_image_bytes)
    relay.hear(submit)
    await until(lambda: relay.service.send.called)
    cause = relay.service.send.call_args.args[0].cause
    assert cause.bad_request and cause.reason.startswith("the images take") and not rig.process.called


async def test_vllm_is_asked_for_a_sign_of_life_after_each_image_so_that_a_long_row_is_no_stall(rig):
    submit, relay = await rig.submit(CAT, DOG), Relay(rig, 64 * MIB)
    relay.hear(submit)
    await until(lambda: relay.in_vllm)
    assert relay.scheduler.send.call_args_list.count(mock.call(m.Ping())) == 2
    relay.hear(m.Stop())


@pytest.mark.parametrize("cache", [{"mode": CacheMode.READ_ONLY}, {"policy": Policy(max_age_s=60)}])
async def test_an_image_is_not_kept_where_blocks_are_not_or_only_briefly(rig, cache):
    for _ in range(2):
        await rig.engine_input(CAT, **cache)
        assert rig.process.call_count == 1


async def test_another_tenant_passes_between_two_images_of_a_long_row(rig):
    order, go, real = [], threading.Event(), rig.process._mock_wraps

    def process(name, data):
        go.wait(60)
        order.append(data)
        return real(name, data)

    rig.process.side_effect = process
    row = [picture(seed) for seed in range(10, 16)]
    tasks = [
        asyncio.create_task(job)
        for job in (rig.expand(*row[:3]), rig.expand(*row[3:]), rig.expand(CAT, tenant="quiet"))
    ]
    await asyncio.sleep(0)
    go.set()
    await asyncio.gather(*tasks)
    assert order.index(CAT) == 1


async def test_work_stops_once_the_images_cannot_fit(rig):
    expanded = await rig.expand(*map(picture, range(50)), max_tokens=2 * IMAGE_TOKENS)
    assert (expanded.at_least_tokens, rig.process.call_count) == (3 * IMAGE_TOKENS, 3)


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


async def test_a_bad_image_is_named_with_its_fault(rig):
    progressive = picture(1, kind="JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for file, fault in [
        (CAT[: len(CAT) // 2], "is corrupt"),
        (CAT[:12], "is corrupt"),
        (picture(1, kind="BMP"), "is corrupt"),
        (with_size(CAT, 9000, 9000), "has 9000 x 9000 pixels; the limit is 80,000,000"),
        (with_size(CAT, 100_000, 100_000), "has more than 80,000,000 pixels"),
        (with_size(CAT, 1, 1_000_000), "has 1 x 1000000 pixels; one side may be at most 200 times"),
        (progressive[:-2] + 300 * last_scan + progressive[-2:], "is a progressive JPEG of more than 256 scans"),
    ]:
        assert (await rig.expand(DOG, file)).problem.startswith(f"image 2 {fault}")
    assert "cannot place the images" in (await rig.expand(CAT, DOG, prompt=rig.prompt(1))).problem


async def test_every_stated_format_is_read(rig):
    frames = [Image.new("P", (20, 20), colour) for colour in (1, 2)]
    frames[0].save(animation := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    files = [picture(1, kind=kind) for kind in ("JPEG", "WEBP")] + [picture(1, kind="JPEG", progressive=True)]
    expanded = await rig.expand(*files, animation.getvalue(), picture(1, mode="L"), picture(1, (1, 1)))
    assert (expanded.problem, [length for _, length in expanded.places]) == ("", [IMAGE_TOKENS] * 6)


async def test_a_prompt_that_another_worker_expanded_differently_is_not_run(rig):
    submit = await rig.submit(CAT)
    with pytest.raises(ExpansionDiffersError):
        await rig.input_of(submit, before=[5])


async def test_a_processor_that_tokenizes_the_prompt_again_makes_no_special_token_of_text(rig):
    tokenizer = rig.vllms.info.get_tokenizer()
    typed = rig.prompt(1) + [token for char in "</s>" for token in tokenizer.encode(char)]
    assert not (await rig.expand(CAT, prompt=typed)).problem
    with mock.patch.object(rig.vllms, "_postprocess_prompt", lambda prompt: tokenizer.encode(tokenizer.decode(prompt))):
        assert "cannot read '</s>' as plain text" in (await rig.expand(CAT, prompt=typed)).problem

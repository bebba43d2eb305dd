import asyncio

from kvtier_router.tenancy.pacing import take_turn


async def test_a_later_request_passes_another_tenants_burst_which_keeps_its_order_and_skips_those_who_left():
    order = []

    async def start(tenant, name):
        await take_turn(tenant)
        order.append(name)

    burst = [asyncio.create_task(start("noisy", number)) for number in range(200)]
    await asyncio.sleep(0)
    for task in burst[100:150]:
        task.cancel()
    await asyncio.create_task(start("quiet", "quiet"))
    await asyncio.wait(burst)
    assert order.index("quiet") <= 24
    assert [name for name in order if name != "quiet"] == [*range(100), *range(150, 200)]
    await take_turn("noisy")

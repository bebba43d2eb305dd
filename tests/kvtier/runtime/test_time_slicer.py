import asyncio

from kvtier.runtime.notifier import Notifier
from kvtier.runtime.time_slicer import TimeSlicer


async def test_blocked_steps_go_on_when_notified_and_not_before():
    changed, answers, checks = Notifier(), [], []

    def steps():
        yield None
        while not answers:
            checks.append(True)
            yield True
        return answers[0]

    job = asyncio.create_task(TimeSlicer().run(steps(), changed.wait))
    for _ in range(50):
        await asyncio.sleep(0)
    assert len(checks) == 1
    answers.append("done")
    changed.notify()
    assert await asyncio.wait_for(job, 10) == "done"


async def test_a_wait_for_a_condition_that_never_holds_ends_at_its_timeout():
    checks = []
    await asyncio.wait_for(Notifier().until(lambda: checks.append(False), 0.01), 10)
    assert checks == [False]

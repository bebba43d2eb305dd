from kvtier_workers.service.drain_file import DrainFile


async def test_the_next_run_sees_a_drain_and_its_end(tmp_path):
    for is_drained in (False, True, True, False):
        assert await DrainFile(tmp_path).save(is_drained=is_drained) is None
        assert DrainFile(tmp_path).is_drained == is_drained


async def test_a_drain_that_cannot_be_recorded_says_why(tmp_path):
    problem = await DrainFile(tmp_path / "gone").save(is_drained=True)
    assert problem == f"cannot change {tmp_path}/gone/drained: No such file or directory"

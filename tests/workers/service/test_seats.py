from kvtier_workers.service.seats import Seats


def test_a_quiet_tenant_may_exceed_the_limit_with_several_requests_until_it_is_as_large():
    seats = Seats()
    for number in range(8):
        seats.add(f"noisy-{number}", "noisy", waiting=False)
    for number in range(7):
        assert seats.may_exceed("quiet") and not seats.may_exceed("noisy")
        seats.add(f"quiet-{number}", "quiet", waiting=True)
    assert not seats.may_exceed("quiet")

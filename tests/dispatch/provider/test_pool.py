"""The room that answers share while they are read."""

from carpool.dispatch.provider.memory import Pool


def test_a_long_stream_gives_up_its_exemption_once_it_fits_again():
    pool = Pool(100)
    assert pool.take("first", 50) and pool.take("stream", 30)
    assert not pool.take("huge", 200)

    pool.release("first")
    assert pool.take("stream", 31)
    assert pool.take("huge", 200)

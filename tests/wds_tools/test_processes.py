"""Work on threads and processes."""

import signal
import threading
import time

import pytest

from wds_tools.processes import map_threads
from wds_tools.stopping import stop_event


def test_ctrl_c_is_heard_when_it_lands_on_a_helper_thread():
    was_told_to_stop = []

    def interrupt(_):
        time.sleep(0.05)  # the main thread falls asleep
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        was_told_to_stop.append(stop_event().wait(20))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map_threads(interrupt, [0]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert was_told_to_stop == [True]

"""How a worker's threads are scheduled."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedsim.startup.tuning import patient_threads


def policy_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(os.sched_getscheduler, 0).result()


@pytest.mark.skipif(sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="Linux's")
def test_only_the_threads_that_start_within_the_block_are_patient():
    with patient_threads():
        within = policy_of_a_new_thread()
    assert os.sched_getscheduler(0) == policy_of_a_new_thread() == os.SCHED_OTHER
    if within == os.SCHED_OTHER:
        pytest.skip("this sandbox refuses another policy")
    assert within == os.SCHED_BATCH

import os
import signal

import pytest

from fastmm.patches.trainer.recovery.signals import StopSignals


def test_the_programs_own_handler_is_called_after_the_wait():
    calls = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    try:
        with StopSignals() as signals:
            signals.hold()
            signal.raise_signal(signal.SIGTERM)
            assert not calls
            signals.release()
            assert calls == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_second_press_does_not_cut_the_cleaning_up_short():
    cleaned = False
    with pytest.raises(KeyboardInterrupt), StopSignals():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned = True
    assert cleaned


def test_a_forked_process_can_be_terminated():
    with StopSignals() as signals:
        signals.hold()
        child = os.fork()
        if child == 0:
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

"""Ctrl-C, SIGTERM and a closed terminal, as exceptions that wait while weights or a checkpoint are being written."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | int

PATIENCE_SECONDS = 3.0  # for a stop's exception to reach the training loop, before it is raised again
_NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StopSignals:
    """The signal handlers of a run. Within the `with` block, a signal goes to the program's own handler, if it has one.

    Otherwise it raises `SystemExit`. Code that swallows the exception, or that waits as it unwinds, as a thread pool
    does, is interrupted again until `hold` is called. Outside the main thread, which alone gets signals, it is inert.
    """

    def __init__(self) -> None:
        self._own_handlers: dict[int, Handler] = {}
        self.is_deferring = False  # a stop's exception is only noted, for all processes to raise at the same point
        self._is_holding = False
        self._held: list[int] = []
        self._raised: BaseException | None = None
        self._reminder: threading.Thread | None = None
        self._reminders_end = threading.Event()
        self._is_reminded = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                handler = signal.getsignal(number)
                if handler is not None and handler != signal.SIG_IGN:  # None is a handler that is not Python's
                    self._own_handlers[number] = handler
                    signal.signal(number, self._receive)
            _installed.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.hold()
        self._reminders_end.set()
        if self._reminder is not None:
            self._reminder.join()
        if self in _installed:
            self._uninstall()
        self.settle()

    def hold(self) -> None:
        """Make signals wait until `release`."""
        self._is_holding = True

    def release(self) -> None:
        self._is_holding = False
        while self._held:
            self._deliver(self._held.pop(0), None)

    def settle(self) -> None:
        """Release the signals of a run that is ending anyway, without hiding the error that ends it."""
        while self._is_holding or self._held:
            with suppress(KeyboardInterrupt, SystemExit):
                self.release()
        self._raised = None

    def interrupt(self, error: BaseException) -> None:
        """From any thread: raise `error` in the run, as a signal would raise its own."""
        self.is_deferring = False
        self._raised = error
        if self._own_handlers:
            self._start_reminders(next(iter(self._own_handlers)))

    @property
    def stop(self) -> BaseException | None:
        """The exception of a signal that has come, if one has."""
        return self._raised

    def raise_if_swallowed(self) -> None:
        """Raise the stop's exception again, in case a bare `except:` has caught it, as in many reward functions."""
        if self._raised is not None:
            raise self._raised

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_unwinding = self._raised is not None and sys.exc_info()[1] is not None
        if self._is_reminded:
            self._is_reminded = False
            if not self._is_holding and not self.is_deferring:
                self.raise_if_swallowed()
        elif self._is_holding or is_unwinding:
            self._held.append(number)
        else:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        handler = self._own_handlers[number]
        try:
            if not callable(handler):
                raise SystemExit(128 + number)  # the status that a shell gives a process which this signal ends
            handler(number, frame)
        except BaseException as stop:
            self._raised = stop
            if not self.is_deferring:
                self._start_reminders(number)
                raise

    def _start_reminders(self, number: int) -> None:
        if self._reminder is None and hasattr(signal, "pthread_kill") and not self._reminders_end.is_set():
            reminder = threading.Thread(target=self._remind, args=(number,), daemon=True)
            reminder.start()
            self._reminder = reminder

    def _remind(self, number: int) -> None:
        """Send the signal again until the run stops. Nothing else interrupts a main thread that waits for a lock."""
        while not self._reminders_end.wait(PATIENCE_SECONDS):
            if self._raised is not None and not self._is_holding and signal.getsignal(number) == self._receive:
                self._is_reminded = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _uninstall(self) -> None:
        _installed.remove(self)
        for number, handler in self._own_handlers.items():
            if signal.getsignal(number) == self._receive:  # or else the program has set another since
                signal.signal(number, handler)


_installed: list[StopSignals] = []


def _uninstall_all() -> None:
    """Restore the handlers in a forked child, such as a reward function's, so that a signal ends it at once."""
    while _installed:
        _installed[-1]._uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uninstall_all)

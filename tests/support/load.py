"""Bounded background load."""

import threading
import time

LONGEST = 600


class Load:
    """While open, a thread for each client calls `step(client, number)` repeatedly. A failure is raised on exit."""

    def __init__(self, clients, step):
        self.done, self._failures, self._stop = 0, [], threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(client, step), daemon=True) for client in clients]

    def _run(self, client, step):
        deadline, number = time.monotonic() + LONGEST, 0
        try:
            with client:
                while not self._stop.is_set() and time.monotonic() < deadline and step(client, number) is not False:
                    number += 1
                    self.done += 1
        except BaseException as failure:
            self._failures.append(failure)

    def join(self):
        for thread in self._threads:
            thread.join()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self.join()
        if self._failures:
            raise self._failures[0]

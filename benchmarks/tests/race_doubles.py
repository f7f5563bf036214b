"""Baselines for test_team_races.py, which add through the job's own gather. Most go wrong above 4 KiB."""

import os
import signal
import time

import numpy

from gpunetio_benchmarks.teams.sides.side import KIB, Form, Side


class Sound(Side):
    def _open(self):
        return 0

    def _synchronize(self):
        pass

    def _forms(self, case):
        return {"in reverse": self._form(case, slice(None, None, -1))}

    def _form(self, case, ranks):
        operand, result = numpy.zeros((2, case.count), "float32")

        def play():
            if case.nbytes > 4 * KIB and self.place.rank == 1:
                self._go_wrong()
            result[:] = sum(numpy.array(self.place.gather(operand.tolist()), "float32")[ranks])

        return Form(play, lambda values: numpy.copyto(operand, values), lambda: result, in_place=False)

    def _go_wrong(self):
        pass


class Hanging(Sound):
    def _go_wrong(self):
        time.sleep(3600)


class Crashing(Sound):
    def _go_wrong(self):
        print("out of luck", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


class Raising(Sound):
    def _open(self):
        raise RuntimeError("no such operator")


class Partial(Sound):
    def _forms(self, case):
        return {"less one rank": self._form(case, slice(1, None))}

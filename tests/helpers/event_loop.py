"""The asynchronous rules again, as a plain event loop that trains one client when its message arrives.

Only the batches and the random generator that picks idle clients come from fedsim.
"""

import copy

import numpy as np
from reference import Reference

from fedsim.util.seeding import stream

ASYNCHRONOUS = {
    "fedbuff": {"server_lr": 0.8, "buffer": 3, "staleness": "polynomial:0.5"},
    "fedasync": {"alpha": 0.7, "staleness": "hinge:2:1"},
    "asyncdiloco": {"outer_lr": 0.7, "outer_momentum": 0.9, "buffer": 3, "c": 0.2, "staleness": "constant"},
}
SIZES = (6, 19, 26, 45, 12, 30)
STEP_TIMES = (0.011, 0.037, 0.23, 0.053, 0.071, 0.1303)
WEIGHTS = {
    "constant": lambda t: 1,
    "polynomial:0.5": lambda t: (1 + t) ** -0.5,
    "hinge:2:1": lambda t: 1 if t <= 1 else 1 / (1 + 2 * (t - 1)),
}
LINK = "8Mbps,10ms"  # a megabyte a second


def write_profiles(path):
    path.write_text("step_time\n" + "\n".join(map(str, STEP_TIMES)))
    return str(path)


class EventLoop(Reference):
    def __init__(self, given, scratch):
        super().__init__({"weighting": "uniform", "keep_momentum": False} | given, scratch)
        self.buffer = self.s.buffer if self.name == "fedbuff" or "order" in given else 1
        one_pass = self.epochs_a_round * self.n / (self.s.cohort or self.n)
        self.epochs_a_round = one_pass * self.buffer / self.n
        self.staleness, self.times, self.downloads = [], [], 0
        self.pile = 0 * self.z
        self.model_bytes = 8 * (len(self.z) + sum(b.numel() for b in self.buffers(self.server) if b.ndim))

    def run(self):
        now, version, at_work, arrived, repeats = 0.0, 0, {}, [], {}
        random = stream(self.s.seed, "cohort", 0)
        while version < self.s.rounds:
            idle = [i for i in range(self.n) if i not in at_work]
            for i in random.choice(idle, self.s.concurrency - len(at_work), replace=False).tolist():
                turn = version + 2**24 * repeats.get(i, 0)
                repeats[i] = repeats.get(i, 0) + 1
                steps = len(self.samples(turn, i))
                trip = steps * STEP_TIMES[i] + self.transfers()
                at_work[i] = now + trip, version, turn, copy.deepcopy(self.server), self.c
                self.downloads += 1
            i = min(at_work, key=lambda i: at_work[i][0])
            now, *job = at_work.pop(i)
            self.staleness.append(version - job[0])
            arrived.append(self.report(i, *job) | {"w": WEIGHTS[self.s.staleness](version - job[0])})
            if len(arrived) == self.buffer:
                self.step(arrived, version)
                self.times.append(now)
                version, arrived, repeats = version + 1, [], {}
                random = stream(self.s.seed, "cohort", version)
        return self.server.state_dict()

    def transfers(self):
        extra = {"scaffold": 16 * len(self.z), "fednova": 8}.get(self.name, 0)
        return 2 * 0.01 + (2 * self.model_bytes + extra) / 1e6

    def report(self, i, version, turn, start, control):
        """Train from what the client downloaded, as the synchronous reference does."""
        present = self.server, self.z, self.c
        self.server, self.z, self.c, self.version = start, self.vector(start), control, version
        reach = self.train(turn, i)
        x = self.vector(self.models[i])
        message = {"client": i, "x": x, "d": x - self.z, "reach": reach}
        message["buffers"] = [buffer.clone() for buffer in self.buffers(self.models[i])]
        if self.name == "scaffold":
            message["control"] = -message["d"] / reach - control
            self.own[i] = self.own[i] + message["control"]
        self.server, self.z, self.c = present
        return message

    def rate(self, turn, step, steps):
        return super().rate(self.version, step, steps)

    def step(self, arrived, version):
        s = self.s
        masses = self.mass[[one["client"] for one in arrived]]

        def mean(value):
            return (
                sum(m * one["w"] * value(one) for m, one in zip(masses, arrived, strict=True)) / masses.sum()
            )

        d = mean(lambda one: one["d"])
        if self.name == "fedasync":
            (one,) = arrived
            self.z = (1 - s.alpha * one["w"]) * self.z + s.alpha * one["w"] * one["x"]
        elif self.name == "asyncdiloco":
            self.pile = self.pile + d
            beta, size = s.outer_momentum, s.buffer
            if (version + 1) % size:
                self.z = self.z + s.outer_lr * (d / size + s.c * beta * self.u)
            else:
                self.u, self.pile = beta * self.u + self.pile / size, 0 * d
                self.z = self.z + s.outer_lr * (d / size + (1 - s.c * size + s.c) * beta * self.u)
        elif self.name == "fedadam":
            self.u, self.v = 0.9 * self.u + 0.1 * d, 0.99 * self.v + 0.01 * d**2
            self.z = self.z + s.server_lr * self.u / (self.v.sqrt() + s.eps)
        elif self.name == "fednova":
            reach = sum(one["reach"] for one in arrived) / len(arrived)
            self.z = self.z + reach * mean(lambda one: one["d"] / one["reach"])
        else:
            self.z = self.z + s.server_lr * d
        if self.name == "scaffold":
            self.c = self.c + sum(one["control"] for one in arrived) / self.n
        self.put(self.server, self.z)
        for index, buffer in enumerate(self.buffers(self.server)):
            change = mean(lambda one: (one["buffers"][index] - buffer).double())  # noqa: B023
            buffer += change if buffer.is_floating_point() else change.round().long()


def first_to_arrive(reference, started, wanted, deadline=np.inf):
    """Play a synchronous reference whose rounds keep the quickest. Returns the times and the late counts."""
    s, now, times, late = reference.s, 0.0, [], []
    model_bytes = 8 * sum(t.numel() for t in reference.server.state_dict().values() if t.ndim)
    transfers = 0.02 + (4 if reference.name == "scaffold" else 2) * model_bytes / 1e6
    for number in range(s.rounds):
        drawn = stream(s.seed, "cohort", number).choice(reference.n, started, replace=False).tolist()
        trips = {i: s.tau * STEP_TIMES[i] + transfers for i in drawn}
        quickest = sorted(drawn, key=trips.get)[:wanted]
        kept = sorted(i for i in quickest if trips[i] <= deadline)
        if kept:
            reference.local_round(number, kept)
        now += min(trips[quickest[-1]], deadline)
        times.append(now)
        late.append(started - len(kept))
    return times, late

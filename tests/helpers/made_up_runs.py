"""Run folders with chosen results, written without training."""

import numpy as np

from fedsim.network.clock import Clock, Round
from fedsim.runs.folder import RunFolder
from fedsim.settings.run import resolve


def make_run(path, accuracies, status="done", val=None, info=None, config=None, extra=None, **flags):
    """Write a run's folder as the runtime does, with an evaluation every second round.

    `extra` has further metrics, which are the same in every row.
    """
    settings = resolve(flags)
    clients, algorithm = settings.rounds.clients, settings.algorithm
    mode = "lockstep" if settings.algo == "sync" else "overlapped" if algorithm.overlap else "blocking"
    folder = RunFolder.create(str(path), None, "run")
    folder.write_config(settings.flat() | (config or {}))
    folder.write_clients(np.random.default_rng(0).integers(0, 99, (clients, 3)), ["a", "$b^", "<i>c"])
    log, clock = folder.open_log([], 0), Clock(settings.network, clients, settings.rounds.seed)
    for number in range(1, 2 * len(accuracies) + 1):
        round = Round(
            number, np.arange(clients), np.full(clients, settings.rounds.tau), 250_000, 250_000, mode
        )
        clock.advance(round)
        log.round(round)
        if number % 2 == 0:
            log.metrics(
                {
                    "round": number,
                    "epoch": number / 2,
                    "test_acc": accuracies[number // 2 - 1],
                    "val_acc": val,
                }
                | {"bytes_up": clock.bytes_up, "bytes_down": clock.bytes_down, "sim_s": clock.seconds}
                | (extra or {})
            )
    log.close()
    own = list(settings.algorithm_values)
    folder.update_info(status=status, explicit=settings.explicit, algo_flags=own, **(info or {}))
    folder.release()

"""The round of Local SGD and FedAvg."""

from typing import Any

from fedsim.orders.order import Order, Worker


class Blocking(Order):
    """Clients start from the server's model, and the next round waits for their mean."""

    def play(self, worker: Worker[Any]) -> None:
        for wave in worker.trained_waves():
            worker.send(wave)
        worker.commit()
        worker.start_mean()
        worker.update()

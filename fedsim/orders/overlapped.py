"""The round of Overlap-Local-SGD, EASGD and CoCoD."""

from typing import Any, ClassVar

from fedsim.network.round import Mode
from fedsim.orders.order import Order, Worker


class Overlapped(Order):
    """Clients keep their own models, and each mean is taken behind the next round's steps."""

    keeps_model: ClassVar[bool] = True
    mode: ClassVar[Mode] = "overlapped"

    def receive(self, worker: Worker[Any], wave: Any) -> None:
        if worker.round_index == 0:
            worker.download(wave)

    def play(self, worker: Worker[Any]) -> None:
        for wave in worker.trained_waves():
            worker.keep(wave)
        worker.commit()
        # The last round's mean, which has had all of these steps to arrive.
        worker.update()
        for wave in worker.waves():
            worker.send(wave)
        worker.start_mean()

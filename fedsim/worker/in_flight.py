"""Messages that have been computed, and have not yet reached the server."""

from typing import NamedTuple

from torch import Tensor

from fedsim.network.timetable import Job


class Parcel(NamedTuple):
    message: Tensor
    """Flat, as `MessageLayout` has it."""
    scores: Tensor
    """The client's training scores, which are logged when it arrives."""


class InFlight:
    """One worker's parcels. It reuses their memory, so it holds as many as were ever in flight at once."""

    def __init__(self, like: Tensor, length: int) -> None:
        self._like = like
        self._length = length
        self.parcels: dict[Job, Parcel] = {}
        self._spare: list[Tensor] = []

    def put(self, job: Job, scores: Tensor) -> Tensor:
        """Returns the memory for the message."""
        message = self._spare.pop() if self._spare else self._like.new_empty(self._length)
        self.parcels[job] = Parcel(message, scores)
        return message

    def take(self, job: Job) -> Parcel:
        """It stays valid until the next `put`."""
        parcel = self.parcels.pop(job)
        self._spare.append(parcel.message)
        return parcel

"""A communicator that counts the data that a rank sends in reductions."""

from mpi4py import MPI


class CountingComm(MPI.Intracomm):
    """Its duplicates, which autocast uses, are of this class too."""

    sent = exchanges = 0

    def _count(self, sent):
        CountingComm.sent += sent
        CountingComm.exchanges += 1

    def Ialltoallv(self, send, receive):
        self._count(sum(send[1][0]))
        return super().Ialltoallv(send, receive)

    def Iallgatherv(self, send, receive):
        self._count(receive[1][0][self.rank] * (self.size - 1))
        return super().Iallgatherv(send, receive)

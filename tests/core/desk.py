from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.requests import peak_cpus
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.refusals.wording import explain
from gpuslice.dialects.pods import pod_request
from tests.builders import pod


class Desk:
    """Places pods and books them."""

    def __init__(self, *nodes):
        self.ledger = Ledger(nodes)

    def add(self, *containers, **options):
        made = pod("p", *containers, **options)
        request = pod_request(made)
        found = place(self.ledger.states(), request, BestFit())
        if found is None:
            self.reason = explain("p", request, self.ledger.states())
            return None
        self.last = Booking(
            owner="p",
            node=found.node,
            grants=found.grants,
            exclusive_cpus=peak_cpus(request.cpu_wishes),
        )
        self.key = made.metadata.uid
        self.ledger.book(self.key, self.last)
        return [grant.index for grant in found.grants]

    def booked(self):
        return [card.booked.memory_mib for state in self.ledger.states() for card in state.cards]

"""Reading a lane during a flood, when waking a thread for each message would cost more than its items."""

from collections.abc import Callable

from cudarpc.agent import Agent, Peer


class Poller:
    """One end of a stream that reads its lane itself. A timer hands the lane back if it stays away."""

    def __init__(self, agent: Agent, peer: Peer) -> None:
        self._timers = agent.timers
        self._peer = peer
        self._timer_set = False

    def poll(self, arrived: Callable[[], object], expecting: bool) -> None:
        """As `Lane.read_here`."""
        try:
            self._peer.lane.read_here(arrived, expecting, True)
        finally:
            if not arrived():
                self.stop()
            elif not self._timer_set:
                self._timer_set = True
                self._timers.after(0, self._on_timer)

    def stop(self) -> None:
        self._peer.lane.watch()

    def _on_timer(self) -> None:
        self._timer_set = False
        self.stop()

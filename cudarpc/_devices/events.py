"""Events. `event.record()` alone would use the current device's stream, so all pass through here."""

import torch


def record_event(stream: torch.Stream) -> torch.Event:
    event = torch.Event(stream.device)
    event.record(stream)
    return event

"""Mistakes that a future could have, each with the scenario or kind of value that exposes it."""

from dataclasses import dataclass

from .mutation import Mutation

FUTURE = "futures/_future.py"
COMBINATORS = "futures/_combinators.py"
TORCH_WAITS = "futures/_foreign_waits.py"
STREAMS = "_devices/streams.py"
POOL = "_devices/stream_pool.py"
LIFETIME = "_devices/lifetime.py"
EVENTS = "_devices/events.py"
BOUNDS = "_base/device_sets.py"
WALKS = "_tensors/walks.py"


@dataclass(frozen=True)
class Mistake(Mutation):
    caught_by: str


MISTAKES = {
    # Events
    "no event record": Mistake(
        EVENTS,
        "event.record(native_stream(stream) if blocking else stream)",
        "pass",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "event on the current device's stream": Mistake(
        STREAMS,
        "Event(torch.accelerator.current_stream(index))",
        "Event(torch.accelerator.current_stream())",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "event on a new stream": Mistake(
        STREAMS,
        "Event(torch.accelerator.current_stream(index))",
        "Event(torch.Stream(index))",
        "events_come_from_the_completing_thread",
    ),
    "an event on the first device only": Mistake(
        STREAMS,
        "sorted(device.index for device in devices)",
        "sorted(device.index for device in devices)[:1]",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "an event on every bounding device": Mistake(
        STREAMS, "cls(use.devices,", "cls(bounds,", "one_event_for_each_used_device"
    ),
    "the fence is dropped": Mistake(
        FUTURE,
        "self._settle(result, None, fence)",
        "self._settle(result, None, None)",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    # Waits
    "no wait for the event": Mistake(
        STREAMS,
        "event.hold_back(streams[index])",
        "pass",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "the current device's stream waits": Mistake(
        STREAMS,
        "event.hold_back(streams[index])",
        "event.hold_back(torch.accelerator.current_stream())",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "the host waits": Mistake(
        STREAMS, "event.hold_back(streams[index])", "event.synchronize()", "nothing_waits_for_a_busy_device"
    ),
    "wait orders nothing": Mistake(
        FUTURE,
        "self._fence.order_current_streams()\n        return self.value()",
        "pass\n        return self.value()",
        "wait_orders_the_current_stream_of_every_used_device",
    ),
    "only the first wait orders": Mistake(
        FUTURE,
        "        return self.value()\n",
        "        self._fence = None\n        return self.value()\n",
        "every_wait_orders_anew",
    ),
    "await orders nothing": Mistake(
        FUTURE, "return self.wait()", "return self.value()", "await_orders_as_wait_does"
    ),
    "value synchronises": Mistake(
        FUTURE,
        "        return self._value  #",
        "        self._fence.order_current_streams()\n        return self._value  #",
        "value_does_not_synchronise",
    ),
    "a second completion wins": Mistake(
        FUTURE,
        "        if store_outcome(",
        "        self._done = False\n        if store_outcome(",
        "a_refused_completion_leaves_the_events_alone",
    ),
    # Memory
    "no record_stream": Mistake(
        LIFETIME, "tensor.record_stream(stream)", "pass", "memory_outlives_the_waiters_work"
    ),
    "record_stream on the current device's stream": Mistake(
        LIFETIME,
        "tensor.record_stream(stream)",
        "tensor.record_stream(torch.accelerator.current_stream())",
        "memory_outlives_the_waiters_work",
    ),
    "record_stream misses the first tensor": Mistake(
        STREAMS,
        "in self._tensors:\n            stream",
        "in self._tensors[1:]:\n            stream",
        "memory_outlives_the_waiters_work",
    ),
    "record_stream misses the last tensor": Mistake(
        STREAMS,
        "in self._tensors:\n            stream",
        "in self._tensors[:-1]:\n            stream",
        "memory_outlives_the_waiters_work",
    ),
    # Callbacks
    "no pool streams": Mistake(
        POOL,
        "_PoolEntry(own_stream(device))",
        "_PoolEntry(torch.accelerator.current_stream(device))",
        "a_callback_has_a_pool_stream_on_every_bounding_device",
    ),
    "a pool stream on the first device only": Mistake(
        FUTURE,
        "PoolStreams(self._devices,",
        "PoolStreams(self._devices[:1],",
        "a_callback_has_a_pool_stream_on_every_bounding_device",
    ),
    "no pool streams after a failure": Mistake(
        FUTURE,
        "if not self._devices:\n            return contextlib",
        "if self._fence is None:\n            return contextlib",
        "a_failed_futures_callback_has_pool_streams_too",
    ),
    "pool streams do not wait": Mistake(
        FUTURE,
        "self._fence.order_current_streams()\n                if self._devices and",
        "pass\n                if self._devices and",
        "a_callbacks_streams_wait_for_the_value",
    ),
    "a late callback gets no streams": Mistake(
        FUTURE,
        "if self._invoke(callback, child) and child is not None:",
        "if [result := callback(self)] and child is not None and child._settle_with(result):",
        "a_callbacks_streams_wait_for_the_value",
    ),
    "the child completes after the streams are restored": Mistake(
        FUTURE,
        "    return child is not None and child._settle_with(result)",
        "return child is not None and child._settle_with(result)",
        "a_child_completes_on_the_callbacks_streams",
    ),
    "no saved device": Mistake(
        STREAMS,
        "self.device_index = torch.accelerator.current_device_index()",
        "self.device_index = None",
        "a_callback_runs_on_the_saved_device",
    ),
    "set_stream's change of device stays": Mistake(
        STREAMS,
        "_torch.maybe_exchange_device(device_index)",
        "pass",
        "a_callback_runs_on_the_saved_device",
    ),
    "streams are not restored": Mistake(
        STREAMS, "_make_current(self._outer_streams,", "_make_current([],", "streams_and_device_are_restored"
    ),
    "the device is not restored": Mistake(
        STREAMS,
        "self._outer_streams, self._outer_device)",
        "self._outer_streams, self._device_index)",
        "streams_and_device_are_restored",
    ),
    "nothing is restored after an error": Mistake(
        STREAMS,
        "_make_current(self._outer_streams,",
        "exc_info[0] or _make_current(self._outer_streams,",
        "streams_and_device_are_restored_after_an_error",
    ),
    # The bounding set
    "the set is not inherited": Mistake(
        FUTURE, "bounded_future(self._devices)", "bounded_future(())", "descendants_inherit_the_set"
    ),
    "the set is not enforced": Mistake(
        STREAMS,
        "if not use.devices.issubset(bounds):",
        "if False:",
        "a_value_outside_the_set_fails_the_future",
    ),
    "one device within the set is enough": Mistake(
        STREAMS,
        "not use.devices.issubset(bounds)",
        "use.devices.isdisjoint(bounds)",
        "a_value_outside_the_set_fails_the_future",
    ),
    "the set is not sorted": Mistake(
        BOUNDS,
        "key=lambda device: device.index",
        "key=lambda device: -device.index",
        "the_set_is_sorted_and_has_no_repeats",
    ),
    "an empty set records events": Mistake(
        FUTURE,
        "return self._settle(result, None, None)",
        "return self._settle(result, None, Fence([torch.device(0)]))",
        "an_empty_set_touches_no_stream",
    ),
    # Combinators
    "wait_all orders nothing": Mistake(
        COMBINATORS, "else future.wait()", "else future.value()", "wait_all_orders_every_result"
    ),
    "a collection has no devices": Mistake(
        COMBINATORS,
        "collected._devices = bounding_set(devices)",
        "pass",
        "a_collection_is_bounded_by_all_its_members",
    ),
    "torch's collection orders nothing": Mistake(
        TORCH_WAITS, "member.wait()", "pass", "torchs_collection_is_safe_on_the_waiting_streams"
    ),
    # The search for tensors
    "only plain containers are searched": Mistake(
        WALKS,
        "return gc.get_referents(item)",
        "return gc.get_referents(item) if kind in (list, tuple, dict) else ()",
        "object",
    ),
    "closures are not searched": Mistake(WALKS, "item.__closure__, ", "", "closure"),
    "object arrays are not searched": Mistake(WALKS, "item.flat if", "() if", "object array"),
    "a tensor's attributes are not searched": Mistake(
        WALKS, "return attributes\n", "return []\n", "attribute of a tensor"
    ),
    "wrappers are not searched": Mistake(
        WALKS,
        "[each for each in attributes if issubclass(type(each), torch.Tensor)]",
        "[]",
        "wrapper subclass",
    ),
}

"""A worker's bounding set, and the device of a peer on which each of its own lands."""

import contextlib
import threading

import torch

from cudarpc._base.device_sets import bounding_set, describe, require_present
from cudarpc._base.errors import RpcError
from cudarpc._base.options import DeviceMap, RpcOptions
from cudarpc._devices import cupy_arrays
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster


class DeviceError(RpcError, ValueError):
    """A tensor is on a device that the options do not allow for."""


class DeviceRoutes:
    """The device maps of a worker, checked against what it and each peer have declared."""

    def __init__(self, roster: Roster, options: RpcOptions) -> None:
        self.bounds = self._declared = tuple(options.devices)
        """This worker's devices. If it declared none, peers' maps add to them, so read this each time."""
        self._roster = roster
        self._maps = options.device_maps
        self._routes: dict[tuple[bytes, bool], DeviceMap] = {}
        self._growing = threading.Lock()
        cupy_arrays.load(self.bounds)
        roster.on_loss.append(self._forget)
        if roster.infers_devices:  # as in torch, take on the devices that peers' maps name here
            roster.on_join.append(self._take_on)

    def check_maps(self) -> None:
        """Raise if a map, ours or a peer's for us, names a worker or a device that is not there."""
        me = self._roster.me
        for name in self._maps:
            if me.world_size and name not in self._roster.latest:
                raise ValueError(f"device_maps of worker {me.name!r} has {name!r}, which is not in the group")
        for peer in list(self._roster.latest.values()):  # one that saw the fault first has left already
            if not (peer.device_map or peer.name in self._maps):
                continue
            try:
                self._route(peer, request=True)
                self._route(peer, request=False)
            except DeviceError as error:
                raise ValueError(str(error)) from None
        cupy_arrays.load(self.bounds)

    def target(self, peer: Peer, device: torch.device, request: bool) -> torch.device:
        me = self._roster.me.name
        if device.type != "cpu" and device not in self.bounds:
            raise DeviceError(
                f"it has a tensor on {device}, but worker {me!r} has devices={describe(self.bounds)}. "
                "Add the device to that option, or move the tensor"
            )
        if peer.name == me and not self._maps.get(me):
            return device
        route = self._route(peer, request)
        if device not in route:
            caller, callee = (me, peer.name) if request else (peer.name, me)
            raise DeviceError(
                f"it has a tensor on {device} of worker {me!r}, which pairs with no device of worker "
                f"{peer.name!r}. Give the two as many devices, "
                f"or on {caller!r} use set_device_map({callee!r}, ...)"
            )
        return route[device]

    def reaches(self, peer: Peer, device: torch.device, request: bool) -> bool:
        """Whether `target` has an answer."""
        try:
            self.target(peer, device, request)
        except DeviceError:
            return False
        return True

    def device_pairs(self, peer: Peer) -> list[tuple[torch.device, torch.device]]:
        """Each of our devices from which tensors may go to a device of `peer`, with that device."""
        pairs: list[tuple[torch.device, torch.device]] = []
        for request in (True, False):
            with contextlib.suppress(DeviceError):
                pairs += self._route(peer, request).items()
        return [(here, there) for here, there in dict.fromkeys(pairs) if "cpu" not in (here.type, there.type)]

    def _take_on(self, peer: Peer) -> None:
        named = [torch.device(device) for device in peer.device_map.values() if device != "cpu"]
        with self._growing, contextlib.suppress(ValueError):  # `_route` tells of a device that is not here
            if named:
                grown = bounding_set([*self.bounds, *named])
                require_present(grown)
                self.bounds = grown

    def _route(self, peer: Peer, request: bool) -> DeviceMap:
        """From our devices to the peer's. A reply goes by the inverse of the map that its request went by."""
        route = self._routes.get((peer.incarnation, request))
        if route is not None:
            return route
        profile, me = peer.profile, self._roster.me.name
        theirs = [torch.device(device) for device in profile.devices]
        inverse = {torch.device(here): torch.device(there) for there, here in peer.device_map.items()}
        by_position = dict(zip(self._declared, theirs, strict=False))
        route = (self._maps.get(peer.name) if request else inverse) or by_position
        ends = [(list(route), me, list(self.bounds))]
        if not profile.infers_devices:
            ends.append((list(route.values()), peer.name, theirs))
        for used, name, declared in ends:
            if outside := [device for device in used if device.type != "cpu" and device not in declared]:
                lacking = name == me and self._roster.infers_devices
                has = "no such device" if lacking else f"devices={describe(declared)}"
                raise DeviceError(
                    f"device_maps of worker {me if request else peer.name!r} uses {describe(outside)} "
                    f"on worker {name!r}, which has {has}"
                )
        self._routes[peer.incarnation, request] = route
        return route

    def _forget(self, peer: Peer) -> None:
        for request in (True, False):
            self._routes.pop((peer.incarnation, request), None)

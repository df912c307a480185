"""Handlers that stop in the debugger."""

import asyncio
import os

import cudarpc


def double(number):
    print("before", number)
    breakpoint()
    number *= 2
    return number


async def double_later(number):
    breakpoint()
    await asyncio.sleep(0)
    return number * 2


def relay(worker, number, timeout):
    return cudarpc.rpc_sync(worker, double, (number,), timeout=timeout)


def items():
    breakpoint()
    yield os.getpid() > 0


class Actor:
    def stop(self):
        breakpoint()
        return "stopped"

    def next(self):
        return "next"

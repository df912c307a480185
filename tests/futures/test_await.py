"""Futures in asyncio."""

import asyncio

import pytest

from cudarpc import CallCancelledError, CUDAFuture


async def suspended_on(future):
    """A task that has reached `await future`."""
    task = asyncio.ensure_future(future)
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def test_a_complete_future_is_awaited_at_once():
    future = CUDAFuture()
    future.set_result((1, 2))
    assert await future == await future == (1, 2)


async def test_another_thread_wakes_every_task(threads):
    future = CUDAFuture()
    tasks = [await suspended_on(future) for _ in range(3)]
    threads.submit(future.set_result, 7)
    assert await asyncio.gather(*tasks) == [7, 7, 7]


async def test_an_equal_error_is_raised():
    future, error = CUDAFuture(), KeyError("k")
    task = await suspended_on(future)
    future.set_exception(error)
    with pytest.raises(KeyError) as raised:
        await task
    assert repr(raised.value) == repr(error)


async def test_gather_takes_futures():
    futures = [CUDAFuture() for _ in range(3)]
    for index, future in enumerate(futures):
        asyncio.get_running_loop().call_soon(future.set_result, index)
    assert await asyncio.gather(*futures) == [0, 1, 2]


async def test_cancelling_one_task_spares_the_future_and_the_others():
    future = CUDAFuture()
    cancelled, other = await suspended_on(future), await suspended_on(future)
    cancelled.cancel()
    with pytest.raises(asyncio.CancelledError):
        await cancelled
    assert not future.done()
    future.set_result(1)
    assert await other == 1


async def test_a_task_cancelled_as_the_future_completes():
    future = CUDAFuture()
    task = await suspended_on(future)
    task.cancel()
    future.set_result(1)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await future == 1


async def test_cancelling_the_future_is_an_ordinary_error_in_the_task():
    future = CUDAFuture()
    task = await suspended_on(future)
    future.cancel()
    with pytest.raises(CallCancelledError):
        await task
    assert not task.cancelled()


async def test_a_future_can_be_awaited_again_after_a_timeout():
    future = CUDAFuture()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.01)
    future.set_result(1)
    assert await future == 1


def test_a_loop_that_closed_while_awaiting_does_not_trouble_the_completer():
    async def start_awaiting():
        awaiting = future.__await__()
        next(awaiting)
        return awaiting

    future = CUDAFuture()
    child = future.then(CUDAFuture.value)
    abandoned = asyncio.run(start_awaiting())
    future.set_result(1)
    abandoned.close()
    assert child.value() == 1

"""How a group knows its members without connecting every pair. Pure: no I/O, threads or clock of its own.

1. Each worker has a copy of the *directory*. The lowest live rank, the *coordinator*, decides every change,
   and the others *follow* it. An incarnation that has departed never returns.
2. Each worker has two paths to the coordinator: a session with it, and a session with a *neighbour*, which
   passes notes on if the first fails. Any other session is dialled on first use.
3. The end of a session is a loss for its two ends alone. The coordinator declares a worker dead only if it
   cannot reach that worker itself, and no follower that it can reach has the worker as a neighbour.
4. A worker with no path looks for any lower rank, and waits to hear whom that one follows. If it finds none
   it coordinates, until it meets one. So each side of a partition gets a coordinator, and groups merge.
5. A coordinator inherits nothing but its own directory. Followers report their state anew whenever their path
   changes, so a note that is lost with a path does no harm.

`Node` is one worker's part. Give it the events, call `step` after them, and it acts through an `Environment`.
"""

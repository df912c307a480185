"""Copies the functions and classes that a receiver cannot import, and keeps their state there.

Such a function's *variables* are its globals, its closure, its defaults and its attributes. Every message
brings them all, and three rules say which values the copy then sees:

1. A call sees each value as the sender had it at that call.
2. But what the receiver has written stays, as it would in a module that the receiver had imported.
3. Until the sender changes that value. So the sender gives each one a version, which rises when it changes.

There are two kinds of write. One changes an object, and one assigns a variable.

| module | job |
|---|---|
| `definitions`, `functions` | Pickle functions and classes |
| `bytecode`, `fingerprints` | Tell what a function reads and assigns, and whether a value has changed |
| `originals`, `states`, `sending` | The sender's objects, their versions, and what a message says of them |
| `kept`, `receiving` | The receiver's copies of objects, and putting them in place of those that arrive |
| `shared_globals` | Globals that the receiver assigns |
| `classes` | One copy of each class, however often it arrives |
"""

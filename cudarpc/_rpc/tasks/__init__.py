"""Tasks: calls that wait on their caller until some worker is free, for `Executor` and `ActorPool`."""

"""The top-level functions, with references, streams, batches and actors. All is written on the agent."""

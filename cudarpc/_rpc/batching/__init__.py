"""Dynamic batching, behind `functions.batched`."""

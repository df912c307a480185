"""What every layer needs to know of tensors, with no RPC in it."""

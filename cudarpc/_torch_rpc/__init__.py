"""`replace_torch_rpc`, which puts cudarpc under torch's names for programs whose imports are fixed."""

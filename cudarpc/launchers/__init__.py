"""Starting workers. Nothing in this package is public but `cudarpc.local_cluster`."""

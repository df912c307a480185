"""Streaming calls. An ordinary call opens a stream, and its items follow as messages of their own."""

"""Turns values into a pickle, buffers and attachments, and back. Nothing here does any I/O."""

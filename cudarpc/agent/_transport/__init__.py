"""Lanes: the ways in which envelopes and their parts get from one worker to another."""

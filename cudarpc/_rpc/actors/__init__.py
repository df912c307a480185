"""Named actors and pools of actors, both built on calls and references."""

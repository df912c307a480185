"""The agent: finds peers, and carries calls between them. Nothing in this package is public."""

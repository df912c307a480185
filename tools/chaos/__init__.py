"""Real workers on several hosts, under kills, freezes and partitions. Run: python -m tools.chaos"""

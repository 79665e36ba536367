"""The parts of `describe`: column detection, statistics and formatting."""

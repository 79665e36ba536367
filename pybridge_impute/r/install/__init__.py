"""Installing the private R."""

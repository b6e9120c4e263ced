"""From settings to phases."""

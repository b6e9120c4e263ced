"""From run folders to statistics and pages."""

"""What every part speaks: errors, checked settings, containers and pytrees."""

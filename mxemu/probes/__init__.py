"""What a device is asked, and how: targeted vectors, random suites, runners and kits."""

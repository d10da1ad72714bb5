"""What one partition keeps, and how it writes: the parts that flights are built on."""

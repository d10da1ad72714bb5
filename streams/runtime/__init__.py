"""What gives the core a clock, Kafka, a disk and a dispatcher."""

"""Everything that relies on aiokafka's private parts."""

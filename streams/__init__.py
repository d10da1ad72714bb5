"""The worker: flights, the journal, the Faust adapter and the embedded broker."""

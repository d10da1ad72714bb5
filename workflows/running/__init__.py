"""Loading the settings, and starting Carpool's parts in this process."""

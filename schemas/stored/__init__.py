"""What Carpool keeps: answers, audit records, dead letters and control messages."""

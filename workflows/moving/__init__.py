"""`carpool migrate`: moving a deployment to other topics. Begin at move.py."""

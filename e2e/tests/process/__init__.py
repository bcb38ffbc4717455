"""These run the shipped files on simulated cards, with no cluster."""

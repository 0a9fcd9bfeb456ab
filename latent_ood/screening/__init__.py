"""What `detect` does: from files of features or images to a saved detector, and from that to decisions."""
